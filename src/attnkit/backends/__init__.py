"""The back ends, and the device code that they share."""
