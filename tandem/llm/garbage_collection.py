"""Keeps Python's garbage collector from stalling a batch's steps."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step of hundreds of rows makes thousands of objects, which die in the next. With Python's
# threshold of 700 they count as old by then, and bring about a full collection every second.
_YOUNG_THRESHOLD = 50_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Leaves a higher threshold alone, and one of 0, which turns the collector off."""
    young = gc.get_threshold()[0]
    if not 0 < young < _YOUNG_THRESHOLD:
        yield
        return
    gc.set_threshold(_YOUNG_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(young)
