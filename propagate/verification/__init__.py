"""Check results against float64."""
