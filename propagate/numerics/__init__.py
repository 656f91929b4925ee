"""Number types that a formula can be called with in place of arrays."""
