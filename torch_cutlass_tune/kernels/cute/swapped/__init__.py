"""Kernels for small outputs, in which the weight is the 64-row operand and K may be split."""
