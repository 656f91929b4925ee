"""The formulas, in ordinary NumPy. They are called with arrays, and with stand-ins for arrays.

NaN is nodata.
"""
