"""The physics: one file to a family of models."""
