"""Fixtures that run each op's test on the native and the portable CPU build, or on a GPU."""

import platform

import numpy as np
import pytest

from tandem.ops.backend import Backend
from tests.ops.harness import Harness

ON_GPU = Backend.choose(None, None).device == "cuda"


@pytest.fixture(
    scope="session",
    params=["default", "portable", pytest.param("deterministic", marks=pytest.mark.gpu)],
)
def device(request):
    if request.param != "portable":
        return Backend.choose(None, None).open(2, request.param == "deterministic")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TANDEM_CPU_FLAGS", "-march=x86-64" if platform.machine() == "x86_64" else "")
        return Backend.choose("cpu", None).open(threads=3)


@pytest.fixture
def harness(device):
    return Harness(device)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
