"""Fit a chain's numbers to observations: at each pixel, over all, or value by value."""
