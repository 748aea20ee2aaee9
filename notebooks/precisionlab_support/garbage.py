"""Choosing when garbage is collected, since torch and its compiler hold millions of objects to search through."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def free_unused_memory() -> None:
    """Collect garbage, and hand torch's cached blocks back to the GPU, so that new tensors leave no gaps in them."""
    gc.collect()
    torch.cuda.empty_cache()


def freeze_survivors() -> None:
    """Collect garbage, and exempt what survives from later collections, which then take milliseconds."""
    gc.collect()
    gc.freeze()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause automatic collection, for work such as compiling or profiling that makes many objects and frees few."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
