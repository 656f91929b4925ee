"""Apply a formula to operands."""
