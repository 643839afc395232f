"""Measuring on the GPU: random operands, the timer and the output check."""
