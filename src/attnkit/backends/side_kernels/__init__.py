"""Kernels in plain Triton that run before or after the main ones, for both GPU back ends."""
