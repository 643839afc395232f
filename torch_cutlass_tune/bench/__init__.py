"""The benchmark: whole compiled functions, default against max-autotune against ours."""
