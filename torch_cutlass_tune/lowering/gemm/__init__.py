"""Enters our kernels among Inductor's choices for one GEMM."""
