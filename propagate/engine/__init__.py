"""Evaluate a plan chunk by chunk, and compare the result with float64."""
