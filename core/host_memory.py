"""How much of the host's memory this process may take, under the limits of its cgroups."""

import math
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_CAP_IPC_LOCK = 1 << 14
# By a line's controllers in /proc/self/cgroup: where its tree is mounted, the files of a group's
# limit and use, and the lines of its memory.stat for the page cache, which the kernel can drop.
_CGROUP_VERSIONS = {
    "": (".", "memory.max", "memory.current", "(?:in)?active_file"),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_(?:in)?active_file",
    ),
}


class HostMemory(NamedTuple):
    """In bytes."""

    free: int
    total: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    state = psutil.virtual_memory()
    limits = [HostMemory(state.available, state.total), *_cgroup_limits(root)]
    return HostMemory(min(each.free for each in limits), min(each.total for each in limits))


def locked_memory_limit() -> float:
    """`ulimit -l` in bytes, or infinity for a process that it does not bind."""
    capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    is_exempt = limit == resource.RLIM_INFINITY or int(capabilities[0], 16) & _CAP_IPC_LOCK
    return math.inf if is_exempt else limit


def _cgroup_limits(root: Path) -> Iterator[HostMemory]:
    """Of our group and those above it. A container may see its own group as the tree's root."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in _CGROUP_VERSIONS:
            continue
        mount, limit_file, used_file, cache_lines = _CGROUP_VERSIONS[controllers]
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / mount / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                limit, used = (int((folder / name).read_text()) for name in (limit_file, used_file))
                with suppress(OSError):
                    stat = (folder / "memory.stat").read_text()
                    used -= sum(map(int, re.findall(rf"(?m)^{cache_lines} (\d+)", stat)))
                yield HostMemory(max(limit - used, 0), limit)
