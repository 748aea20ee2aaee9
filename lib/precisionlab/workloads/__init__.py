"""The models that notebooks time."""
