"""Recipes: the record of how an output was made, its formats, and its replay."""
