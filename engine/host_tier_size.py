"""The size of an actor's host tier: its default, and the checks of one that was asked for."""

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.core.host_memory import host_memory, locked_memory_limit
from tandem.ops.device import NotEnoughMemory

GIB = 1 << 30
_DEFAULT_SHARE = 0.6  # of the free memory; the rest is for Ray, the ingress and the page cache


def default_size(device: DeviceName, actors: int) -> float:
    """In GiB, for each of so many actors on this host. A CPU's pool is host memory already."""
    return _DEFAULT_SHARE * host_memory().free / actors / GIB if device == "cuda" else 0


def check_size(gib: float, device: DeviceName, ranks: int, actors: int, unloaded: int = 1) -> None:
    """`actors` share this host, and `unloaded` of them have yet to take their memory."""
    free, total = host_memory()
    for count, limit, error, what in (
        (actors, total, TandemError, "of memory"),
        (unloaded, free, NotEnoughMemory, "free"),
    ):
        if gib * GIB * count > limit:
            each = f" for each of {count} actors, {gib * count:g} GiB in all" * (count > 1)
            raise error(
                f"--kv-offloading-size is {gib:g} GiB{each}, but this host or its container has "
                f"{limit / GIB:,.1f} GiB {what}; lower it"
            )
    if device == "cuda" and gib * GIB / ranks > (locked := locked_memory_limit()):
        each = f", {gib / ranks:g} GiB a rank" * (ranks > 1)
        raise TandemError(
            f"--kv-offloading-size is {gib:g} GiB{each}, but a process may lock only "
            f"{int(locked) >> 10:,} KiB here; lower it, or raise `ulimit -l` (in Docker, with "
            "--ulimit memlock=-1)"
        )


def count_slots(gib: float, block_bytes: int) -> int:
    """`block_bytes` is that of all ranks together."""
    if gib and gib * GIB < block_bytes:
        raise TandemError(
            f"--kv-offloading-size is {gib:g} GiB, but a block takes "
            f"{block_bytes / 1024:,.0f} KiB; raise it, or give 0 to turn the host tier off"
        )
    return int(gib * GIB // block_bytes)
