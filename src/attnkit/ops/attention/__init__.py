"""The attention operators: their checks, plans and derivatives."""
