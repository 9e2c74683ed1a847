"""Checkpoints that their makers' libraries wrote, against those libraries' own dequantization."""

import sys

import pytest
import torch
from safetensors.torch import load_file

from tandem import LLM
from tests.helpers.agreement import assert_agrees
from tests.helpers.network_namespace import run_in_namespace
from tests.helpers.quantized.checkpoint import UNPACKED
from tests.helpers.quantized.makers.recipes import LIBRARIES, PACKED, PACKERS, RECIPES
from tests.helpers.quantized.models import FORMATS, load_reference, sample_matrix, tolerance
from tests.models.loader.test_quantized_checkpoints import GREEDY, PROMPTS, SMALL


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The libraries run where there is no network, whatever they may try to fetch or report."""
    if not LIBRARIES.exists():
        pytest.skip(f"the makers' libraries are not in {LIBRARIES}; `make test` installs them")
    folder = tmp_path_factory.mktemp("makers")
    command = [sys.executable, "-m", "tests.helpers.quantized.makers", folder]
    done = run_in_namespace(command, timeout=280)
    if done.returncode:
        pytest.fail(done.stdout[-6000:], pytrace=False)
    return folder


def check_checkpoint(folder, backend):
    """Needs none of the libraries, so the folder may come from another machine."""
    results = LLM(folder, device=backend.device, **SMALL).generate(PROMPTS, GREEDY)
    bound = tolerance(folder.name, backend.open(1))
    assert_agrees(load_reference(folder / UNPACKED), results, bound)


@pytest.mark.parametrize("name", RECIPES)
def test_a_makers_checkpoint_agrees(written, backend, name):
    check_checkpoint(written / name, backend)


@pytest.mark.parametrize("format", [format for each in PACKERS.values() for format in each])
def test_our_packers_give_the_makers_bytes(written, format):
    module, weight = sample_matrix()
    stored = FORMATS[format].quantize({module: weight}).stored
    ours = {name.removeprefix(f"{module}."): tensor for name, tensor in stored.items()}
    theirs = load_file(written / PACKED.format(format))
    assert theirs.keys() == ours.keys() - {"bias", "input_scale"}
    for name, tensor in theirs.items():
        torch.testing.assert_close(ours[name], tensor, rtol=0, atol=0)
