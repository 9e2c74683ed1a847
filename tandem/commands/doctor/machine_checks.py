"""Checks of the driver, memory, framework and compiler. Each returns what it found, or raises."""

import shutil
from collections import Counter
from importlib import import_module

import psutil

from tandem.core.config import DeviceName, LibraryName
from tandem.core.errors import format_gib
from tandem.ops.backend import Backend
from tandem.ops.driver import Driver, DriverError, NoGpu
from tandem.ops.tensor_library import open_library
from tandem.ops.toolchain import NoCompiler, find_cuda, find_cxx

_GIB = 1 << 30
_MIN_SHARED_BYTES = 2 * _GIB


class Advice(Exception):
    """Tandem works, but not as well as it could."""


def check_driver() -> str:
    try:
        found = Driver()
        gpus = Counter(
            "{} ({}, compute capability {}.{})".format(
                gpu.name, format_gib(gpu.total_bytes), *gpu.capability
            )
            for gpu in found.gpus()
        )
        version = "for CUDA {}.{}".format(*found.cuda_version())
    except NoGpu:
        return "no NVIDIA driver shows a GPU, so only the CPU can be used"
    except DriverError as error:
        raise Advice(str(error)) from None
    return "; ".join([version, *(f"{count} x {gpu}" for gpu, count in gpus.items())])


def check_shared_memory() -> str:
    """Ray's object store is in /dev/shm. KV blocks pass through it where CUDA IPC cannot work."""
    free = shutil.disk_usage("/dev/shm").free
    if free < min(_MIN_SHARED_BYTES, psutil.virtual_memory().total // 4):
        raise Advice(
            f"/dev/shm has {free >> 20:,} MiB free, so Ray will keep its objects on disk, which is "
            f"slow; in a container, use --shm-size={_MIN_SHARED_BYTES // _GIB}g or more"
        )
    return f"{free / _GIB:.1f} GiB free in /dev/shm"


def check_framework(device: DeviceName | None, library: LibraryName | None) -> str:
    backend = Backend.choose(device, library)
    open_library(backend.library, backend.device).zeros([1], "float32")
    found = f"{backend.library} {import_module(backend.library).__version__} for {backend.device}"
    if backend.notice:
        raise Advice(f"{found}. {backend.notice}")
    return found


def check_compiler(backend: Backend) -> str:
    library = backend.build()
    try:
        versions = [find_cxx().version]
        if backend.device == "cuda":
            cuda = find_cuda()
            versions += [f"{cuda.nvcc.command[0]}: {cuda.nvcc.version}"]
            versions += [f"cuBLASLt {cuda.cublas_version}"]
    except NoCompiler:
        return f"none is needed, since {library} is built"
    return "; ".join([*versions, f"built {library.name}"])
