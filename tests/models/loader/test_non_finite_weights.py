"""A weight that is not finite is refused at load, by its name in the files."""

import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tandem import LLM, TandemError
from tandem.models.loader.checkpoint import UnreadableWeights
from tandem.models.loader.finite_check import describe_non_finite, is_finite
from tandem.models.loader.mtp_weights import HEAD_FILE, PROJECTION, save_head
from tests.helpers.mtp_heads import random_head, save_predictable_model
from tests.helpers.pangu_reference import Pangu
from tests.helpers.tiny_models import save_random_model
from tests.helpers.tiny_vision_models import save_random_ernie_vl, save_random_idefics3
from tests.ops.harness import bfloat16_bits, from_bits

SMALL = {"num_blocks": 4, "max_num_seqs": 1, "max_num_batched_tokens": 8, "max_model_len": 32}


def test_every_16_bit_number_is_judged_as_numpy_does():
    bits = np.arange(1 << 16, dtype=np.uint16)
    for values, floats in ((bits, from_bits(bits)), (bits.view(np.float16),) * 2):
        finite = np.isfinite(floats)
        assert is_finite(values[finite])
        assert not any(is_finite(np.array([value])) for value in values[~finite])


def test_a_float32_is_refused_exactly_if_bfloat16_makes_it_infinite():
    near = np.arange(0x7F7F7FF0, 0x7F7F8010, dtype=np.uint32).view(np.float32)
    for value in (*near, *-near):
        values = np.float32([1, value])
        assert is_finite(values) == np.isfinite(from_bits(bfloat16_bits(values))).all()


@pytest.mark.parametrize("index", [0, 1 << 19, -1])
def test_one_value_is_found_anywhere_in_a_large_tensor(index):
    values = bfloat16_bits(np.random.default_rng(0).normal(size=(1025, 1025)))
    assert is_finite(values)
    values.flat[index] = 0xFF80
    assert not is_finite(values)
    assert re.match(r"has 1 of 1,050,625 values .* first is -inf", describe_non_finite(values))


@pytest.mark.parametrize(
    ("save", "settings"),
    [
        (lambda folder: save_predictable_model(folder, 1), {"speculative": "mtp"}),
        (lambda folder: save_random_model(folder, "ernie4_5_moe"), {"quantization": "wint4"}),
        (lambda folder: Pangu(folder), {"speculative": "mtp"}),
        (save_random_ernie_vl, {}),
        (save_random_idefics3, {}),
    ],
    ids=["mtp", "quantized experts", "latents", "ernie-vl", "idefics3"],
)
def test_each_kind_of_tensor_is_refused_by_name(tmp_path, save, settings):
    from safetensors.torch import load_file, save_file

    save(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {name: values.float() for name, values in load_file(path).items()}
    unread = ("model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight")
    kinds = {re.sub(r"\d+", "", name): name for name in sorted(tensors) if name not in unread}
    for number, name in enumerate(kinds.values()):
        spoilt = tensors[name].clone()
        spoilt.view(-1)[-1] = [np.nan, np.inf, -np.inf, 3.4e38][number % 4]
        save_file(tensors | {name: spoilt}, path)
        with pytest.raises(UnreadableWeights, match=re.escape(f"{path}: {name}")):
            LLM(tmp_path, **SMALL, **settings)


def test_the_rank_that_saved_it_is_named(tiny_llama, tmp_path):
    from tests.helpers.paddle_checkpoints import copy_config, save_ranks

    weights = load_file(tiny_llama / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][-1, 0] = np.inf
    save_ranks(copy_config(tiny_llama, tmp_path), weights, ranks=2)
    name = "model_state.tp01.pdparams: ernie.layers.1.mlp.up_gate_proj.weight has 1 of"
    with pytest.raises(UnreadableWeights, match=name):
        LLM(tmp_path, **SMALL)


def test_a_tensor_that_the_model_does_not_use_may_hold_anything(tiny_llama, tmp_path):
    path = shutil.copytree(tiny_llama, tmp_path / "model") / "model.safetensors"
    save_file(load_file(path) | {"value_head.weight": np.float32([np.nan])}, path)
    assert LLM(path.parent, **SMALL).generate([5])[0].outputs[0].token_ids


def test_a_head_that_has_diverged_does_not_replace_the_last_one(tiny_llama, tmp_path):
    head = random_head(tiny_llama)
    saved = save_head(tmp_path, head, np.int32([9])).read_bytes()
    head[f"{PROJECTION}.weight"][3, 4] = np.nan
    with pytest.raises(TandemError, match=f"diverged, so no head was saved: {PROJECTION}.weight"):
        save_head(tmp_path, head, np.int32([9]))
    assert (tmp_path / HEAD_FILE).read_bytes() == saved
