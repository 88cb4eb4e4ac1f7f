"""The public functions. Import them from `attnkit`."""
