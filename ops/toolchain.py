"""Finds the compilers and cuBLASLt, in NVIDIA's wheels or in a CUDA toolkit."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tandem.core.errors import TandemError
from tandem.ops.driver import Driver, DriverError

_MIN_CUDA = 12  # the first to compile for Hopper's own instructions
_MIN_WHEEL_CUDA = 13  # the first whose nvcc comes as a wheel


class NoCompiler(TandemError):
    pass


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    @classmethod
    def of(cls, command: Sequence[str]) -> "Compiler":
        run = subprocess.run([*command, "--version"], capture_output=True, errors="replace")
        lines = (line for line in run.stdout.splitlines() if re.search(r"\d\.\d", line))
        return cls(tuple(command), next(lines, command[0]))


@dataclass(frozen=True)
class CudaToolkit:
    nvcc: Compiler
    cublas_version: str
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]


def find_cxx() -> Compiler:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return Compiler.of(command)
    problem = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise NoCompiler(f"the kernels need a C++ compiler, and {problem}; install g++ or set CXX")


def find_cuda() -> CudaToolkit:
    """cuBLASLt is a wheel's if there is one for nvcc's version of CUDA. A tensor library for CUDA
    loads that one too, and a process can have only one."""
    nvcc, major = _find_nvcc()
    home, name = Path(nvcc.command[0]).resolve().parent.parent, f"libcublasLt.so.{major}"
    compile_flags, link_flags = [], [f"-L{home / 'lib'}"]  # nvcc looks in lib64, which wheels lack
    if wheels := in_wheels(f"*/lib/{name}"):
        cublas = wheels[0].parent.parent
        # Searched last, so that the wheel's other headers do not shadow the toolkit's.
        compile_flags += [f"-Xcompiler=-idirafter,{cublas / 'include'}"]
        link_flags += [f"-L{cublas / 'lib'}", f"-l:{name}"]
    else:
        cublas = home
        link_flags += ["-lcublasLt", f"-Xlinker=-rpath={home / 'lib64'}"]
    return CudaToolkit(nvcc, _cublas_version(cublas), tuple(compile_flags), tuple(link_flags))


def in_wheels(pattern: str) -> list[Path]:
    """Files of NVIDIA's wheels, which share a namespace package."""
    spec = find_spec("nvidia")
    roots = spec.submodule_search_locations or [] if spec else []
    return [path for root in roots for path in sorted(Path(root).glob(pattern), reverse=True)]


def _find_nvcc() -> tuple[Compiler, int]:
    """The first nvcc whose code the driver can run, and its major version."""
    named = [f"{home}/bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []
    places = [*named, *map(str, in_wheels("cu*/bin/nvcc")), "nvcc", "/usr/local/cuda/bin/nvcc"]
    limit, problem = None, "none was found"
    with suppress(DriverError):  # a build for another machine
        limit = Driver().cuda_version()[0]
    for path in filter(None, map(shutil.which, places)):
        nvcc = Compiler.of([path])
        major = int(match[1]) if (match := re.search(r"release (\d+)", nvcc.version)) else 0
        if _MIN_CUDA <= major <= (limit or major):
            return nvcc, major
        problem = f"{path} is for CUDA {major}"
    wanted = f"from {_MIN_CUDA} to the driver's {limit}" if limit else f"{_MIN_CUDA} or later"
    wheel = "" if limit and limit < _MIN_WHEEL_CUDA else "install Tandem with the extra nvidia, "
    raise NoCompiler(
        f"the CUDA kernels need an nvcc for CUDA {wanted}, and {problem}; {wheel}set CUDA_HOME to "
        "such a toolkit, or use --device cpu"
    )


def _cublas_version(folder: Path) -> str:
    header = folder / "include/cublas_api.h"
    text = header.read_text(errors="replace") if header.exists() else ""
    return ".".join(re.findall(r"#define CUBLAS_VER_\w+ (\d+)", text)) or "of unknown version"
