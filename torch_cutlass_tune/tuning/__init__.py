"""Takes one problem from a request to a decision."""
