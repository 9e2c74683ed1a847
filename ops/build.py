"""Compiles csrc/ into one library per back end, in a cache keyed by content."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from tandem.core.errors import TandemError
from tandem.ops.tensor import libinfo

SOURCES = Path(__file__).parent.parent / "csrc"
_COMMON = ("-std=c++17", "-O3")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem"
    folder = Path(os.environ.get("TANDEM_CACHE_DIR") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TandemError(f"cannot use {folder}: {error.strerror}; set TANDEM_CACHE_DIR") from error
    return folder


@dataclass(frozen=True)
class Target:
    folder: str  # of csrc/
    flags: tuple[str, ...]
    machine: str = ""  # what the flags leave unsaid

    @classmethod
    def cpu(cls) -> "Target":
        flags = shlex.split(os.environ.get("TANDEM_CPU_FLAGS", "-march=native"))
        return cls("cpu", (*flags, "-ffp-contract=off"), _instruction_set())

    @classmethod
    def cuda(cls, capability: tuple[int, int]) -> "Target":
        if capability < (8, 0):
            raise TandemError(f"the GPU has compute capability {capability}; 8.0 is the least")
        arch = os.environ.get("TANDEM_CUDA_ARCH") or "{}{}".format(*capability)
        code = "-gencode=arch=compute_90a,code=sm_90a" if arch == "90" else f"-arch=sm_{arch}"
        return cls("cuda", (code, f"-DTANDEM_ARCH={arch}"))

    def sources(self) -> list[Path]:
        files = [*SOURCES.iterdir(), *(SOURCES / self.folder).iterdir()]
        return sorted(path for path in files if path.suffix in (".h", ".cuh", ".cc", ".cu"))

    def key(self) -> str:
        digest = hashlib.sha256(repr((self, _COMMON, metadata.version("apache-tvm-ffi"))).encode())
        for path in self.sources():
            digest.update(path.name.encode() + path.read_bytes())
        return f"{self.folder}-{digest.hexdigest()[:16]}"


def build(target: Target) -> Path:
    """The compiled library. Needs a compiler only if the cache lacks it."""
    library = cache_folder() / f"{target.key()}.so"
    if library.exists():
        return library
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=library.parent) as work:
                _compile(target, Path(work)).replace(library)
    return library


def _compile(target: Target, work: Path) -> Path:
    cxx = find_cxx()
    host = [*cxx, *_COMMON, "-fPIC", "-fvisibility=hidden", "-pthread"]
    host += [f"-I{path}" for path in libinfo.include_paths()]
    # tvm_ffi has loaded its library by the time that ours needs it, so no path is recorded.
    link = [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    if target.folder == "cpu":
        compilers = {".cc": [*host, *target.flags]}
        linker = [*cxx, "-pthread"]
    else:
        linker = [find_nvcc(), *target.flags]
        headers, cublas = _cublas()
        device = [*linker, *_COMMON, "-Xcompiler=-fPIC,-fvisibility=hidden", *headers]
        compilers = {".cc": [*host, "-DTANDEM_CUDA"], ".cu": [*device, "-DTANDEM_CUDA"]}
        link += cublas

    print(f"Compiling the {target.folder} kernels; this happens once.", file=sys.stderr, flush=True)
    objects = {s: work / f"{s.name}.o" for s in target.sources() if s.suffix in compilers}
    commands = [[*compilers[s.suffix], "-c", str(s), "-o", str(o)] for s, o in objects.items()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(_run, commands))
    library = work / "kernels.so"
    _run([*linker, "-shared", *map(str, objects.values()), *link, "-o", str(library)])
    return library


def _run(command: list[str]) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise TandemError(f"this command failed:\n{shlex.join(command)}\n{result.stderr[-4000:]}")


def find_cxx() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    lack = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise TandemError(f"the kernels need a C++ compiler, and {lack}; install g++ or set CXX")


def find_nvcc() -> str:
    home = os.environ.get("CUDA_HOME")
    for command in [f"{home}/bin/nvcc"] * bool(home) + ["nvcc", "/usr/local/cuda/bin/nvcc"]:
        if shutil.which(command):
            return command
    raise TandemError("the CUDA kernels need nvcc; install the CUDA toolkit or set CUDA_HOME")


def _cublas() -> tuple[list[str], list[str]]:
    """Compiler and linker flags for the cuBLASLt that the tensor library loads, which is a wheel's
    as a rule, or else for the toolkit's."""
    spec = find_spec("nvidia")
    for root in spec.submodule_search_locations or [] if spec else []:
        for library in sorted(Path(root).glob("*/lib/libcublasLt.so.*"), reverse=True):
            link = [
                f"-L{library.parent}",
                f"-l:{library.name}",
                f"-Xlinker=-rpath={library.parent}",
            ]
            # Searched last, so that the wheel's other headers do not shadow the toolkit's.
            return [f"-Xcompiler=-idirafter,{library.parent.parent / 'include'}"], link
    return [], ["-lcublasLt"]


def _instruction_set() -> str:
    """What -march=native means here. Hosts with other processors may share the cache."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {features}"
