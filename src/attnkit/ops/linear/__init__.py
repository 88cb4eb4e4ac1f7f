"""The two passes of Sparse-Linear Attention's linear branch."""
