"""GPU kernels, and the functions that choose between them and a plain path."""
