"""What the machine has. Each check returns what it found, or raises what is wrong."""

import re
import shutil
import subprocess
from importlib import import_module

import psutil

from tandem.core.config import DeviceName, LibraryName
from tandem.core.errors import TandemError
from tandem.ops import build
from tandem.ops.backend import Backend, gpu_capability
from tandem.ops.libraries import open_library

_GIB = 1 << 30
_ENOUGH_SHARED = 2 * _GIB


class Advice(Exception):
    """Tandem works, but not as well as it could."""


def driver() -> str:
    if not shutil.which("nvidia-smi") and gpu_capability() is None:
        return "no NVIDIA driver, so only the CPU can be used"
    query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    if not shutil.which(query[0]):
        return "a GPU answers, but nvidia-smi is not there to name it"
    answer = subprocess.run(query, capture_output=True, text=True, timeout=60)
    if answer.returncode:
        raise Advice(f"nvidia-smi failed: {' '.join((answer.stdout + answer.stderr).split())}")
    cards = answer.stdout.strip().splitlines()
    return "; ".join(f"{cards.count(card)} x {card}" for card in dict.fromkeys(cards))


def shared_memory() -> str:
    """Ray's object store lies there, and KV blocks pass through it when CUDA IPC cannot be used."""
    free = shutil.disk_usage("/dev/shm").free
    if free < min(_ENOUGH_SHARED, psutil.virtual_memory().total // 4):
        raise Advice(
            f"/dev/shm has {free >> 20:,} MiB free, so Ray will keep its objects on disk, which is "
            f"slow; in a container, use --shm-size={_ENOUGH_SHARED // _GIB}g or more"
        )
    return f"{free / _GIB:.1f} GiB free in /dev/shm"


def framework(device: DeviceName | None, library: LibraryName | None) -> str:
    backend = Backend.choose(device, library)
    open_library(backend.library, backend.device).zeros([1], "float32")
    found = f"{backend.library} {import_module(backend.library).__version__} on {backend.device}"
    if device is None and backend.device == "cpu" and shutil.which("nvidia-smi"):
        raise Advice(f"{found}; to use a GPU, install Tandem with the extra gpu or torch")
    return found


def compiler(backend: Backend) -> str:
    library = backend.build()
    try:
        commands = [build.find_cxx(), *[[build.find_nvcc()]] * (backend.device == "cuda")]
    except TandemError:
        return f"none is needed, since {library} is built"
    return "; ".join([*map(_version, commands), f"built {library.name}"])


def _version(command: list[str]) -> str:
    text = subprocess.run([*command, "--version"], capture_output=True, text=True).stdout
    return next((line for line in text.splitlines() if re.search(r"\d\.\d", line)), command[0])
