"""The functions that formulas may use, and the kinds of value that formulas are called with."""
