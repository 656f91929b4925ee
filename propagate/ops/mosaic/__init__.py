"""Join many files."""
