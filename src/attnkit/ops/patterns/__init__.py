"""The steps that turn ranges and rules into a pattern's blocks, lists and bits."""
