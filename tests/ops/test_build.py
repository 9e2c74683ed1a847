"""The cache of compiled kernels, with compilers that only write empty files."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tandem import TandemError
from tandem.ops import toolchain
from tandem.ops.build import Target, build
from tests.helpers.fake_driver import NO_DEVICE, fake_gpu_env

COMPILER = """#!/bin/sh
[ "$1" = --version ] && echo "{version}" && exit
while [ "$1" != -o ]; do shift; done
: >"$2"
"""
HOPPER = Target("cuda", ("-arch=sm_90",))


class FakeToolchain:
    def __init__(self, folder):
        self.folder = folder

    def compiler(self, name, version):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(COMPILER.format(version=version))
        path.chmod(0o700)
        return str(path)

    def nvcc(self, home, release):
        return self.compiler(f"{home}/bin/nvcc", f"Cuda compilation tools, release {release}")

    def cublas(self, minor):
        for name in ("include", "lib"):
            (self.folder / "wheels/cu13" / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "wheels/cu13/lib/libcublasLt.so.13").touch()
        header = f"#define CUBLAS_VER_MAJOR 13\n#define CUBLAS_VER_MINOR {minor}\n"
        (self.folder / "wheels/cu13/include/cublas_api.h").write_text(header)


@pytest.fixture
def tools(tmp_path, monkeypatch, fake_driver):
    tools, which = FakeToolchain(tmp_path), toolchain.shutil.which
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", tools.compiler("bin/c++", "c++ 12.2.0"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: None if "/usr/" in name else which(name))
    monkeypatch.setattr(toolchain, "in_wheels", lambda p: list((tmp_path / "wheels").glob(p)))
    monkeypatch.setattr("tandem.ops.driver._LIBRARY", str(fake_driver))
    for name, value in fake_gpu_env(fake_driver).items():
        monkeypatch.setenv(name, value)
    return tools


def test_an_upgrade_of_either_compiler_or_of_cublas_rebuilds(tools):
    tools.nvcc("wheels/cu13", "13.0")
    tools.cublas(0)
    built = [build(HOPPER)]
    assert build(HOPPER) == built[0]
    tools.nvcc("wheels/cu13", "13.2")
    built.append(build(HOPPER))
    tools.cublas(1)
    built.append(build(HOPPER))
    on_cpu = build(Target.cpu())
    tools.compiler("bin/c++", "c++ 14.1.0")
    assert len({*built, build(HOPPER), on_cpu, build(Target.cpu())}) == 6


def test_a_build_removes_what_a_killed_one_left(tools):
    cache, compiler = tools.folder / "cache", tools.folder / "bin/c++"
    # The whole process group: a compiler that outlived the build could write during the removal.
    compiler.write_text(compiler.read_text().replace(': >"$2"', ': >"$2"; kill -KILL 0'))
    command = [sys.executable, "-m", "tandem", "build", "--device", "cpu"]
    assert subprocess.run(command, start_new_session=True).returncode == -signal.SIGKILL
    [unfinished] = filter(Path.is_dir, cache.iterdir())
    tools.compiler("bin/c++", "c++ 12.2.0")
    assert build(Target.cpu()).exists() and not unfinished.exists()


def test_a_host_with_no_compiler_finds_a_build_made_ahead(tools, monkeypatch):
    tools.nvcc("toolkit", "13.0")
    with monkeypatch.context() as there:
        there.setenv("CUDA_HOME", str(tools.folder / "toolkit"))
        there.setenv("FAKE_DRIVER_INIT", str(NO_DEVICE))
        ahead = build(HOPPER), build(Target.cpu())
    assert build(HOPPER) == ahead[0]
    with pytest.raises(TandemError, match=r"need an nvcc .* none was found; install"):
        build(Target.cuda((8, 0)))
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert (build(HOPPER), build(Target.cpu())) == ahead


def test_an_earlier_gpus_kernels_are_assembled_for_this_one_under_the_same_key(monkeypatch):
    monkeypatch.setenv("TANDEM_CUDA_ARCH", "80")
    there, here = Target.cuda((8, 0)), Target.cuda((9, 0))
    assert there.key() == here.key()
    assert (there.extra_flags, here.extra_flags) == ((), ("-gencode=arch=compute_80,code=sm_90",))


def test_nvcc_is_the_first_that_the_driver_can_run_and_cublas_matches_it(tools, monkeypatch):
    def found():
        cuda = toolchain.find_cuda()
        return cuda.nvcc.command[0], "-l:libcublasLt.so.13" in cuda.link_flags

    tools.cublas(1)
    tools.nvcc(".", "11.5")
    with pytest.raises(TandemError, match=r"from 12 to the driver's 13, and .* is for CUDA 11"):
        found()
    monkeypatch.setenv("FAKE_DRIVER_VERSION", "12080")  # which the wheel's nvcc would not help
    with pytest.raises(TandemError, match=r"CUDA 11; set CUDA_HOME .*, or use --device cpu"):
        found()
    monkeypatch.setenv("FAKE_DRIVER_VERSION", "13000")
    on_path, in_wheel = tools.nvcc(".", "12.8"), tools.nvcc("wheels/cu13", "13.0")
    assert found() == (in_wheel, True)
    monkeypatch.setenv("FAKE_DRIVER_VERSION", "12080")
    assert found() == (on_path, False)
    named = tools.nvcc("toolkit", "12.4")
    monkeypatch.setenv("CUDA_HOME", str(tools.folder / "toolkit"))
    assert found() == (named, False)
