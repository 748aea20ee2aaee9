"""Tools that say what arithmetic really ran, and why."""
