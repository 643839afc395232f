"""What Inductor's generated code calls."""
