"""Keeps Python's full garbage collections from pausing the streams."""

import gc

# A full collection walks the objects of every request in flight, which takes tens of milliseconds.
# Python's threshold of 10 gives one every few seconds under load, and requests leave few cycles.
_THRESHOLD = 200


def defer_full_collections() -> None:
    """Call it once the libraries are loaded. Young objects are collected as often as before."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], _THRESHOLD)
