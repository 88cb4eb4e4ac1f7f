"""The attention operators: their checks, plans and derivatives."""

from attnkit.ops.attention import derivatives  # noqa: F401  # It completes the operators.
