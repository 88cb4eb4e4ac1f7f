"""What PyTorch sees: a folder for each operator, and `define.py`, which makes them."""
