"""Configs of models whose layers differ: what counts as the same network, and what does not."""

import json

import pytest

from tandem import TandemError
from tandem.models.loader.config_compare import architecture_digest, require_same_architecture
from tandem.models.registry import read_architecture
from tests.helpers.tiny_models import tiny_settings

SIZES = tiny_settings("llama", model_type="gemma3_text", num_hidden_layers=4, sliding_window=40)
# One Gemma 3, as transformers 4 and 5 save it.
OLD = SIZES | {
    "sliding_window_pattern": 2,
    "rope_theta": 5e5,
    "rope_local_base_freq": 2e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
}
NEW = SIZES | {"layer_types": ["sliding_attention", "full_attention"] * 2, "rope_parameters": ROPES}


def describe(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_architecture(folder)


def test_a_pattern_and_its_list_of_layers_are_one_network(tmp_path):
    old, new = describe(tmp_path, OLD), describe(tmp_path, NEW)
    require_same_architecture(new, old, tmp_path)
    assert architecture_digest(new) == architecture_digest(old)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sliding_window": 48}, "sliding_window is 48 and not 40"),
        ({"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}, "layer 1's "),
        (
            {"rope_parameters": ROPES | {"sliding_attention": {"rope_theta": 3e4}}},
            "layer 0's rope_theta is 30000.0 and not 20000.0",
        ),
    ],
)
def test_a_change_in_some_layers_is_another_network(tmp_path, changes, message):
    running, found = describe(tmp_path, OLD), describe(tmp_path, NEW | changes)
    with pytest.raises(TandemError, match=message):
        require_same_architecture(found, running, tmp_path)
    assert architecture_digest(found) != architecture_digest(running)
