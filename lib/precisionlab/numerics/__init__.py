"""Formats, rounding and summation: pure functions that import nothing else of precisionlab."""
