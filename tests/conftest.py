"""Fixtures and plugins for the whole suite."""

import signal

import pytest
from hypothesis import HealthCheck, settings

from tandem.ops.backend import Backend
from tests.helpers.fake_driver import build_driver
from tests.helpers.tiny_models import SMOLLM, save_random_model

pytest_plugins = [
    "pytester",
    "tests.helpers.shared_cluster",
    "tests.helpers.skip_policy",
    "tests.helpers.two_passes",
]

# How long an example takes to draw or to run depends on what the other worker is doing.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def backend():
    """A GPU where there is one. Tests of the CPU's own promises ask for the CPU by name."""
    return Backend.choose(None, None)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_random_model(folder, "llama")
    return folder


@pytest.fixture(scope="session")
def smollm_folder():
    from tandem.core.hub import fetch_weights, find_folder

    folder = find_folder(SMOLLM)
    fetch_weights(SMOLLM, folder)
    return folder


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
