"""The only place that knows Inductor's private lowering API."""
