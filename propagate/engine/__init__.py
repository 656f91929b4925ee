"""Evaluate a formula over rasters, chunk by chunk."""
