"""Whole pieces of work, which Python, the commands and batches all call: save, verify, info."""
