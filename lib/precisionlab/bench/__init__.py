"""Timing, hardware facts, and evidence of what ran."""
