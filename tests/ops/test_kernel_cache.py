"""The kernel cache on real file systems that are read-only or full, with the real compiler."""

import shlex
import shutil
import sys

import pytest

from tandem import TandemError
from tandem.ops.build import Target, build, load, locate
from tests.helpers.network_namespace import run_in_namespace


def python(code):
    return shlex.join([sys.executable, "-c", code])


# `tandem build`, in which one source file stands for all, to save time.
BUILD = python(
    "from tandem import cli; from tandem.ops import build\n"
    "build.Target.sources = lambda _: [build.SOURCES / 'cpu/matmul.cc']\n"
    "cli.main()"
)
BUILD += " build --device cpu"


def run_on_tmpfs(folder, options, *commands):
    """The commands see a file system of their own at $DISK."""
    mount = f'export DISK={shlex.quote(str(folder))}; mount -t tmpfs -o {options} none "$DISK"'
    done = run_in_namespace(["sh", "-c", " && ".join([mount, *commands])], timeout=280)
    return done.returncode, [line for line in done.stdout.splitlines() if "Compiling" not in line]


@pytest.mark.parametrize(
    ("options", "below", "reason"),
    [
        ("ro", "", "Read-only file system"),
        ("ro", "/new", "Read-only file system"),
        ("nr_inodes=1", "", "No space left on device"),
        ("size=16k", "", "No space left on device"),
    ],
)
def test_a_cache_that_cannot_take_the_build_gives_one_line(tmp_path, options, below, reason):
    status, lines = run_on_tmpfs(tmp_path, options, f'TANDEM_CACHE_DIR="$DISK{below}" {BUILD}')
    [line] = lines
    assert status == 1 and f"kernel cache {tmp_path}{below}: {reason}; set TANDEM_CACHE_DIR" in line


@pytest.mark.parametrize(("size", "is_full"), [("2m", True), ("1g", False)])
def test_a_failure_with_no_reason_is_a_full_disk_only_where_room_is_short(tmp_path, size, is_full):
    """nvcc's front end fails in this way."""
    (compiler := tmp_path / "c++").write_text("#!/bin/sh\necho Compilation aborted. >&2; exit 1")
    compiler.chmod(0o700)
    (disk := tmp_path / "cache").mkdir()
    run = f'CXX={shlex.quote(str(compiler))} TANDEM_CACHE_DIR="$DISK" {BUILD}'
    status, lines = run_on_tmpfs(disk, f"size={size}", run)
    assert status == 1 and ("No space left on device" in lines[0]) == is_full
    assert ("Compilation aborted." in lines) != is_full


def test_a_read_only_cache_that_has_the_build_serves(tmp_path):
    """On a GPU, actors also take a lock while they measure their memory."""
    use = (
        "from tandem.ops.build import Target, host_lock, load\n"
        "with host_lock('test'): print(load(Target.cpu()).padded_rows(1) > 0)"
    )
    copy = f'cp {shlex.quote(str(build(Target.cpu())))} "$DISK"'
    (disk := tmp_path / "cache").mkdir()
    run = f'TMPDIR="$DISK/.." TANDEM_CACHE_DIR="$DISK" {python(use)}'
    assert run_on_tmpfs(disk, "rw", copy, 'mount -o remount,ro "$DISK"', run) == (0, ["True"])


def test_a_build_needs_no_room_in_tmpdir(tmp_path):
    (disk := tmp_path / "tmp").mkdir()
    fill = 'head -c 4096 /dev/zero > "$DISK/filler"'
    run = f'TMPDIR="$DISK" TANDEM_CACHE_DIR={shlex.quote(str(tmp_path))} {BUILD}'
    status, lines = run_on_tmpfs(disk, "size=4k", fill, run)
    assert (status, lines) == (0, [str(*tmp_path.glob("*.so"))])


def test_a_damaged_build_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    shutil.copy(__file__, library := locate(Target.cpu()))
    with pytest.raises(TandemError, match=f"^cannot load the kernels .*; delete {library} if"):
        load(Target.cpu())
