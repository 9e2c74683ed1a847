"""What `make serve` installs. The installer and the server are scripts that note their words."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.helpers.fake_driver import MISMATCH, NO_DEVICE, STUB_LIBRARY, fake_gpu_env
from tests.helpers.network_namespace import ROOT


@pytest.fixture
def make_serve(tmp_path, fake_driver):
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "ops/driver.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    python = f'[ "$1" = -m ] || exec {shlex.quote(sys.executable)} "$@"; echo "$@"'
    for name, text in (("python", python), ("tandem", 'echo tandem "$@"')):
        (script := tmp_path / ".venv/bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        script.chmod(0o700)

    def run(*words, **hardware):
        """Returns the extras of each install."""
        command = ["make", "--silent", "serve", "PYTHON=too-old", "MODEL=m", *words]
        env = {"PATH": os.environ["PATH"]} | fake_gpu_env(fake_driver, **hardware)
        *installs, start = subprocess.check_output(command, cwd=tmp_path, env=env).splitlines()
        assert start == b"tandem serve m"
        return [line.decode().rpartition(" --editable ")[2] for line in installs]

    return run


@pytest.mark.parametrize(
    ("hardware", "extra"),
    [
        ({}, ".[cuda]"),
        ({"init": NO_DEVICE}, ".[cpu]"),
        ({"init": STUB_LIBRARY}, ".[cpu]"),
        # The start then says what is wrong, and does not take the CPU in silence.
        ({"init": MISMATCH}, ".[cuda]"),
        ({"cuda": 12040}, ".[cuda]"),
    ],
)
def test_the_driver_decides_and_a_second_start_installs_nothing(make_serve, hardware, extra):
    assert make_serve(**hardware) == [extra]
    assert make_serve(**hardware) == []


def test_a_card_that_comes_later_gets_its_packages(make_serve):
    assert make_serve(init=NO_DEVICE) == [".[cpu]"]
    assert make_serve() == [".[cuda]"]


def test_the_choice_can_be_overridden(make_serve):
    assert make_serve("EXTRAS=cpu") == [".[cpu]"]


@pytest.mark.parametrize(
    ("words", "hardware"), [([], {}), ([], {"init": NO_DEVICE}), (["EXTRAS=cpu"], {})]
)
def test_a_gpu_build_of_paddle_is_never_replaced(make_serve, tmp_path, words, hardware):
    site = tmp_path / ".venv/lib/python3.12/site-packages"
    (site / "paddlepaddle_gpu-3.3.1.dist-info").mkdir(parents=True)
    assert make_serve(*words, **hardware) == [".[gpu,nvidia]"]
