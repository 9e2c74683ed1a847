"""The size of an actor's host tier: its default, and the checks of one that was asked for."""

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.host_memory import host_memory, locked_memory_limit
from tandem.ops.device import NotEnoughMemory

GIB = 1 << 30
_DEFAULT_SHARE = 0.6  # of the host's memory, for all its tiers together
_KEPT_FREE = 0.25  # of it, for Ray, the ingress, the page cache and other programs


def default_bytes(ranks: int) -> int:
    """For one of so many ranks that this host has room for. The share is of the whole, so that it
    is the same for an actor that starts when its neighbours have taken theirs."""
    free, total = host_memory()
    return int(max(min(_DEFAULT_SHARE * total / ranks, free - _KEPT_FREE * total), 0))


def check_size(gib: float, device: DeviceName, ranks: int, actors: int) -> None:
    """Refuses a size that `actors` on this host could never have, with `ranks` ranks each."""
    if gib * GIB * actors > (total := host_memory().total):
        each = f" for each of {actors} actors, {gib * actors:g} GiB in all" * (actors > 1)
        raise TandemError(
            f"--kv-offloading-size is {gib:g} GiB{each}, but this host or its container has "
            f"{total / GIB:,.1f} GiB of memory; lower it"
        )
    if device == "cuda" and gib * GIB / ranks > (locked := locked_memory_limit()):
        each = f", {gib / ranks:g} GiB a rank" * (ranks > 1)
        raise TandemError(
            f"--kv-offloading-size is {gib:g} GiB{each}, but a process may lock only "
            f"{int(locked) >> 10:,} KiB here; lower it, or raise `ulimit -l` (in Docker, with "
            "--ulimit memlock=-1)"
        )


def asked_bytes(gib: float, ranks: int, block_bytes: int) -> int:
    """One rank's part of a size, if it is free now. `block_bytes` is that rank's too."""
    size, free = int(gib * GIB / ranks), host_memory().free
    asked = f"--kv-offloading-size is {gib:g} GiB" + f", {gib / ranks:g} GiB a rank" * (ranks > 1)
    if size < block_bytes:
        raise TandemError(
            f"{asked}, but a block takes {block_bytes / 1024:,.0f} KiB; raise it, or give 0 to "
            "turn the host tier off"
        )
    if size > free:
        raise NotEnoughMemory(
            f"{asked}, but this host or its container has {free / GIB:,.1f} GiB free; lower it, or "
            "stop other programs"
        )
    return size
