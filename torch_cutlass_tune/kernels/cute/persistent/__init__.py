"""Kernels whose blocks each go through many output tiles, plain or with a fused epilogue."""
