"""Tools that answer for the user's own environment and data."""
