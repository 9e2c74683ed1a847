"""Compiles csrc/ into one library per back end, in a cache keyed by content and toolchain."""

import ctypes
import errno
import hashlib
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from filelock import FileLock

from tandem.core.errors import TandemError
from tandem.ops.tensor import Module, libinfo, load_module
from tandem.ops.toolchain import Compiler, CudaToolkit, NoCompiler, find_cuda, find_cxx, in_wheels

SOURCES = Path(__file__).parent.parent / "csrc"
MIN_CAPABILITY = (8, 0)
_COMMON_FLAGS = ("-std=c++17", "-O3")
_ROOM = 256 << 20  # bytes; with fewer free, a compiler's failure is put down to a full disk


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tandem"
    folder = Path(os.environ.get("TANDEM_CACHE_DIR") or default)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cache_error(folder, error) from error
    return folder


@contextmanager
def host_lock(name: str) -> Iterator[None]:
    """A lock among this user's processes. It works with a read-only cache too."""
    cache = cache_folder()
    folder = cache if os.access(cache, os.W_OK) else Path(tempfile.gettempdir())
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(folder / f"tandem-{os.getuid()}-{name}.lock"))
        except OSError as error:
            raise _cache_error(folder, error) from error
        yield


def _cache_error(folder: Path, error: OSError) -> TandemError:
    return TandemError(
        f"cannot write to the kernel cache {folder}: {error.strerror}; set TANDEM_CACHE_DIR to a "
        "writable folder with free space, or fill this one ahead with `tandem build`"
    )


@dataclass(frozen=True)
class Target:
    """What to compile for. Its repr is part of the cache key."""

    folder: str  # cpu or cuda, under csrc/
    flags: tuple[str, ...]
    machine: str = ""  # what -march=native stands for on this host
    extra_flags: tuple[str, ...] = field(default=(), repr=False)  # not part of the key

    @classmethod
    def cpu(cls) -> "Target":
        flags = shlex.split(os.environ.get("TANDEM_CPU_FLAGS", "-march=native"))
        return cls("cpu", (*flags, "-ffp-contract=off"), _instruction_set())

    @classmethod
    def cuda(cls, capability: tuple[int, int]) -> "Target":
        if capability < MIN_CAPABILITY:
            raise TandemError("compute capability {}.{} is below 8.0".format(*capability))
        own = "{}{}".format(*capability)
        arch = os.environ.get("TANDEM_CUDA_ARCH") or own
        code = "-gencode=arch=compute_90a,code=sm_90a" if arch == "90" else f"-arch=sm_{arch}"
        # The driver would translate an earlier GPU's PTX itself, but not from a newer nvcc.
        is_earlier = arch.isdecimal() and int(arch) < int(own)
        extra_flags = (f"-gencode=arch=compute_{arch},code=sm_{own}",) if is_earlier else ()
        return cls("cuda", (code, f"-DTANDEM_ARCH={arch}"), extra_flags=extra_flags)

    def sources(self) -> list[Path]:
        files = [*SOURCES.iterdir(), *(SOURCES / self.folder).iterdir()]
        return sorted(path for path in files if path.suffix in (".h", ".cuh", ".cc", ".cu"))

    def key(self) -> str:
        """Equal for builds of the same sources and flags, whatever compiled them."""
        settings = (self, _COMMON_FLAGS, metadata.version("apache-tvm-ffi"))
        digest = hashlib.sha256(repr(settings).encode())
        for path in self.sources():
            digest.update(path.name.encode() + path.read_bytes())
        return f"{self.folder}-{digest.hexdigest()[:16]}"


def locate(target: Target) -> Path:
    """Where the library is, or will be. With no compiler, it is the newest from these sources."""
    folder, key = cache_folder(), target.key()
    try:
        cxx, cuda = _toolchain(target)
    except NoCompiler:
        if built := list(folder.glob(f"{key}-*.so")):
            return max(built, key=os.path.getmtime)
        raise
    versions = (cxx.version, cuda and (cuda.nvcc.version, cuda.cublas_version), target.extra_flags)
    return folder / f"{key}-{hashlib.sha256(repr(versions).encode()).hexdigest()[:8]}.so"


def build(target: Target) -> Path:
    """Returns the compiled library, and compiles it if it is not cached."""
    library = locate(target)
    if library.exists():
        return library
    try:
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _build_into(target, library)
    except OSError as error:
        raise _cache_error(library.parent, error) from error
    return library


def _build_into(target: Target, library: Path) -> None:
    prefix = f"{library.stem}.build-"
    for unfinished in library.parent.glob(f"{prefix}*"):  # left by a killed process
        shutil.rmtree(unfinished, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=library.parent) as work:
        try:
            _compile(target, Path(work)).replace(library)
        except TandemError as failure:
            if os.strerror(errno.EDQUOT) in str(failure):
                raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)) from failure
            # nvcc does not always say so, and has removed its temporary files by now.
            if os.strerror(errno.ENOSPC) in str(failure) or shutil.disk_usage(work).free < _ROOM:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from failure
            raise


def load(target: Target) -> Module:
    """Builds and loads the library. It records no path to a wheel's cuBLASLt, so that it works in
    any environment; that is loaded here first."""
    library = build(target)
    if target.folder == "cuda":
        for path in in_wheels("*/lib/libcublasLt.so.*"):
            ctypes.CDLL(str(path))
    try:
        return load_module(str(library))
    except RuntimeError as error:
        raise TandemError(
            f"cannot load the kernels ({str(error).splitlines()[-1]}); delete {library} if it is "
            "damaged, or set TANDEM_CACHE_DIR to a folder from which programs may run"
        ) from error


def _toolchain(target: Target) -> tuple[Compiler, CudaToolkit | None]:
    return find_cxx(), find_cuda() if target.folder == "cuda" else None


def _compile(target: Target, work: Path) -> Path:
    cxx, cuda = _toolchain(target)
    host = [*cxx.command, *_COMMON_FLAGS, "-fPIC", "-fvisibility=hidden", "-pthread"]
    host += [f"-I{path}" for path in libinfo.include_paths()]
    # tvm_ffi has loaded its library by the time that ours needs it, so no path is recorded.
    link = [f"-L{Path(libinfo.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    if cuda is None:
        compilers = {".cc": [*host, *target.flags]}
        linker = [*cxx.command, "-pthread"]
    else:
        linker = [*cuda.nvcc.command, *target.flags, *target.extra_flags]
        if not shutil.which("g++"):  # nvcc's own choice
            linker.append(f"-ccbin={cxx.command[0]}")
        device = [*linker, *_COMMON_FLAGS, "-Xcompiler=-fPIC,-fvisibility=hidden"]
        device += cuda.compile_flags
        compilers = {".cc": [*host, "-DTANDEM_CUDA"], ".cu": [*device, "-DTANDEM_CUDA"]}
        link += cuda.link_flags

    print(f"Compiling the {target.folder} kernels; this happens once.", file=sys.stderr, flush=True)
    objects = {s: work / f"{s.name}.o" for s in target.sources() if s.suffix in compilers}
    commands = [[*compilers[s.suffix], "-c", str(s), "-o", str(o)] for s, o in objects.items()]
    _run_all(commands, work)
    library = work / "kernels.so"
    _run_all([[*linker, "-shared", *map(str, objects.values()), *link, "-o", str(library)]], work)
    return library


def _run_all(commands: list[list[str]], work: Path) -> None:
    """Runs the commands, one per core at a time. The pool only waits: this thread starts them all,
    so none can start after a signal handler has looked for the children to kill."""
    # Temporary files go to the cache too, so only one disk can be full, and says so in English.
    env = os.environ | {"TMPDIR": str(work), "LC_ALL": "C"}
    cores = os.cpu_count() or 1
    running: set[Future[None]] = set()
    with ThreadPoolExecutor(cores) as pool:
        for command in commands:
            if len(running) == cores:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for job in done:
                    job.result()
            process = Popen(command, stdout=DEVNULL, stderr=PIPE, errors="replace", env=env)
            running.add(pool.submit(_finish, process, command))
        for job in running:
            job.result()


def _finish(process: Popen[str], command: list[str]) -> None:
    _, errors = process.communicate()
    if process.returncode:
        raise TandemError(f"this command failed:\n{shlex.join(command)}\n{errors[-4000:]}")


def _instruction_set() -> str:
    """What -march=native means here. Hosts with other processors may share the cache."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return f"{platform.machine()} {features}"
