"""Compute a tree of stages chunk by chunk, and compare it with float64."""
