"""RoPE's frequencies against transformers', and the settings that are refused."""

from dataclasses import replace

import pytest
from transformers import Phi3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tandem.core.errors import TandemError
from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.loader.config_compare import architecture_digest
from tandem.models.rope import RopeConfig
from tandem.models.specs.attention import AttentionSpec, for_max_length
from tests.helpers.tiny_models import tiny_settings

LONG = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "original_max_position_embeddings": 100,
    "short_factor": [1 + i / 50 for i in range(16)],
    "long_factor": [1.0 + i for i in range(16)],
}


def architecture_with(rope, **settings):
    config = ModelConfig.parse(tiny_settings("llama", rope_parameters=rope, **settings), "test")
    return Architecture(config, (replace(AttentionSpec.of(config), partial_rope=True),))


@pytest.mark.parametrize("length", [100, 101])
@pytest.mark.parametrize("changes", [{}, {"factor": 3.0}, {"attention_factor": 1.5}], ids=str)
def test_long_rope_is_that_of_the_longest_request(length, changes):
    settings = {"rope_parameters": LONG | changes, "original_max_position_embeddings": 100}
    config = Phi3Config(**tiny_settings("llama", hidden_size=256, pad_token_id=0, **settings))
    frequencies, scale = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=length)

    [mixer] = for_max_length(architecture_with(LONG | changes).mixers, length)

    assert mixer.rope.frequencies(64) == pytest.approx(frequencies.numpy(), rel=1e-5)
    assert mixer.rope.scale() == pytest.approx(scale)


@pytest.mark.parametrize(("rope", "distinct"), [(LONG, 2), ({}, 1)], ids=["long", "plain"])
def test_the_max_length_changes_the_models_hash_only_with_the_factors(rope, distinct):
    model = architecture_with(rope)
    fitted = [replace(model, mixers=for_max_length(model.mixers, n)) for n in (50, 100, 101, 512)]
    assert len(set(map(architecture_digest, fitted))) == distinct


def test_each_type_of_layer_has_its_own_parameters():
    entries = {"full_attention": {"rope_theta": 7.0}, "sliding_attention": {"rope_theta": 5.0}}
    config = architecture_with(entries, rope_scaling={"type": "linear", "factor": 8}).config
    full, sliding = (RopeConfig.of(config, kind) for kind in entries)
    assert (full.rope_theta, full.factor, sliding.rope_theta, sliding.factor) == (7, 8, 5, 1)
    with pytest.raises(TandemError, match="no entry for 'chunked_attention'"):
        RopeConfig.of(config, "chunked_attention")


@pytest.mark.parametrize(
    ("rope", "device", "message"),
    [
        (
            LONG | {"long_factor": [1.0] * 32},
            "cpu",
            "long_factor of 32 numbers for RoPE's 16 pairs",
        ),
        (LONG | {"short_factor": [0.0] * 16}, "cpu", "short_factor"),
        (LONG | {"long_mscale": 1.2}, "cpu", "long_mscale"),
        ({"partial_rotary_factor": 1.5}, "cpu", "partial_rotary_factor"),
        ({"partial_rotary_factor": 0.3}, "cpu", "rotates 19 of a head's 64"),
        ({"partial_rotary_factor": 0.375}, "cuda", "RoPE on 24 values"),
    ],
)
def test_a_rope_that_cannot_be_honoured_is_refused(rope, device, message):
    with pytest.raises(TandemError, match=message):
        architecture_with(rope).check(device)
