"""A stage on another grid. The kernel's side and the reference's share only `geometry.py`."""
