"""What the tests share: the back ends present, inputs for them, and the comparison with the reference."""
