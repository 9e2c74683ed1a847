"""Ends a private cluster's processes and removes its scratch folder, however the launcher ends.

SIGKILL lets the launcher do nothing, so this file also runs as a small process that outlives it.
By then the cluster's processes have lost their parents, and Ray has put them into many process
groups. So they are found by a variable that they all inherit.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

_MARK = "_TANDEM_SCRATCH"  # SCRATCH_VARIABLE; as a script, this file imports nothing of Tandem
_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 10


class Cleanup:
    """Covers the processes that start after it is made."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="tandem-", dir="/tmp"))
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, self.scratch],
            stdin=subprocess.PIPE,  # which the kernel closes when we die
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of reach of signals to our process group
        )
        # Without SPT_NOENV, Ray writes a worker's title over what /proc shows of its variables.
        os.environ.update({_MARK: str(self.scratch), "SPT_NOENV": "1"})

    def run(self) -> None:
        """Returns when all are gone. This process prints nothing afterwards."""
        for stream in (sys.stdout, sys.stderr):  # Ray would report each death
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        _clean_up(self.scratch, spared=self._process.pid)  # which takes over if we are killed now
        self._process.kill()
        self._process.wait()

    def cancel(self) -> None:
        """For a launch that fails before Ray starts."""
        del os.environ[_MARK]
        self._process.communicate()


def has_ended(process: psutil.Process) -> bool:
    """A first thread that is a zombie does not suffice: the files close with the last thread."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return is_zombie or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def _clean_up(scratch: Path, spared: int | None = None) -> None:
    # All are frozen first, so that none can start another behind our back.
    frozen: set[psutil.Process] = set()
    while found := {each for each in _processes(scratch) if each.pid != spared} - frozen:
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
        frozen |= found
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that we can wait for grandchildren
    for process in frozen:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_SECONDS
    while not all(map(has_ended, frozen)) and time.monotonic() < deadline:
        time.sleep(0.01)
    psutil.wait_procs(frozen, timeout=0)  # leaves no zombies where pid 1 does not reap them
    shutil.rmtree(scratch, ignore_errors=True)


def _processes(scratch: Path) -> set[psutil.Process]:
    """Those with the mark, and their descendants and ours, which may have dropped it."""
    us = psutil.Process()
    roots = {us} | {each for each in psutil.process_iter() if _mark(each) == str(scratch)}
    found = set(roots)
    for root in roots:
        with suppress(psutil.Error):
            found.update(root.children(recursive=True))
    return found - {us}


def _mark(process: psutil.Process) -> str | None:
    with suppress(psutil.Error, OSError):  # another user's, or it has just ended
        return process.environ().get(_MARK)
    return None


if __name__ == "__main__":
    sys.stdin.buffer.read()
    _clean_up(Path(sys.argv[1]))
