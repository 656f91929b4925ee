"""Gradients and uncertainties."""
