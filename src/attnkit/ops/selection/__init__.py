"""The steps of the sparse selectors."""
