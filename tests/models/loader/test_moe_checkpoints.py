"""A mixture of experts gives the same bits, however its checkpoint was saved."""

import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tandem import LLM, TandemError
from tests.helpers.mtp_heads import random_head
from tests.helpers.paddle_checkpoints import (
    copy_config,
    paddle,
    paddle_state,
    save_ranks,
    save_shards,
    save_whole,
)
from tests.helpers.tiny_models import edit_json, save_random_model
from tests.models.loader.test_paddle_checkpoints import SavedModel, answer, digest, open_checkpoint

# Every expert's matrices are square, and so is the router: no shape tells which way round it is.
SQUARE = {"hidden_size": 32, "moe_intermediate_size": 32, "moe_num_experts": 32}


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("ernie"), SQUARE | {"tie_word_embeddings": False}
    return SavedModel(folder, "ernie4_5_moe", **settings)


@pytest.fixture
def folder(ernie, tmp_path):
    return copy_config(ernie.folder, tmp_path / "a copy")


def save_whole_experts_by_rank(folder, weights, ranks=2):
    """ERNIEKit's expert parallelism: attention is cut, and each expert is whole on one rank."""
    experts = {name: x for name, x in weights.items() if ".experts." in name}
    others = {name: x for name, x in weights.items() if name not in experts}
    for rank in range(ranks):
        own = {n: x for n, x in experts.items() if int(n.split(".")[-3]) % ranks == rank}
        state = paddle_state(others, rank, ranks) | paddle_state(own)
        paddle.save(state, str(folder / f"model_state.tp{rank:02}.pdparams"))


FORMATS = {
    "safetensors in shards": lambda f, w: save_shards(f, paddle_state(w)),
    "pdparams": lambda f, w: save_whole(f, paddle_state(w)),
    "2 ranks": lambda f, w: save_ranks(f, w, 2),
    "4 ranks": lambda f, w: save_ranks(f, w, 4),
    "whole experts by rank": save_whole_experts_by_rank,
}


@pytest.mark.parametrize("file_format", FORMATS)
def test_ernie_answers_alike_however_paddle_saved_it(ernie, folder, file_format):
    FORMATS[file_format](folder, ernie.weights)
    assert answer(folder) == ernie.answer


def test_ernie_is_quantized_alike_however_it_was_saved(ernie, folder):
    save_ranks(folder, ernie.weights, 2)
    expected = answer(ernie.folder, quantization="wint4")
    assert answer(folder, quantization="wint4", tensor_library="torch") == expected != ernie.answer


def test_the_checkpoints_tensor_parallel_size_need_not_be_the_engines(ernie, folder):
    save_ranks(folder, ernie.weights, 4)
    assert answer(folder, tensor_parallel_size=2) == answer(ernie.folder, tensor_parallel_size=2)


def test_the_router_and_its_bias_keep_their_float32_bits(ernie, folder):
    for name in ("gate.weight", "moe_statics.e_score_correction_bias"):
        name = f"model.layers.1.mlp.{name}"
        save_ranks(folder, ernie.weights, 2)
        before, finer = digest(folder), ernie.weights[name] * np.float32(1 + 2**-12)
        save_ranks(folder, ernie.weights | {name: finer}, 2)
        assert digest(folder) != before
        assert np.array_equal(open_checkpoint(folder).weight(name).values(), finer)


@pytest.mark.parametrize("tail", [True, 2])
def test_tail_layers_are_left_out_whether_or_not_they_were_saved(ernie, folder, tail):
    config = {"num_hidden_layers": 2 + tail, "remove_tail_layer": tail}
    edit_json(folder / "config.json", moe_layer_end_index=1 + tail, **config)
    extra = {n.replace("s.1.", "s.2.", 1): x for n, x in ernie.weights.items() if "layers.1." in n}
    for weights in (ernie.weights, ernie.weights | extra):
        save_whole(folder, paddle_state(weights))
        assert answer(folder) == ernie.answer


def test_the_head_drafts_alike_from_ranks_and_from_its_subfolder(ernie, folder, tmp_path):
    head, mtp = random_head(ernie.folder), {"speculative": "mtp", "adaptive_speculation": False}

    def head_digest(model, **settings):
        assert answer(model, **mtp, **settings)[:2] == ernie.answer[:2]
        llm = LLM(model, device="cpu", num_blocks=8, max_num_seqs=2, **mtp, **settings)
        return llm._engine.fingerprint.mtp_head

    save_file(head, tmp_path / "head.safetensors")
    expected = head_digest(ernie.folder, mtp_weights=tmp_path / "head.safetensors")
    save_ranks(folder, ernie.weights | head, 2, dtype="float32")
    assert head_digest(folder) == expected
    save_ranks(folder, ernie.weights, 2)
    (folder / "mtp").mkdir()
    save_shards(folder / "mtp", paddle_state(head, dtype="float32"), count=1)
    assert head_digest(folder) == expected


def test_paddles_config_without_keys_for_shared_experts_or_tying_loads(tmp_path):
    """As FastDeploy's tests give the config of ERNIE-4.5-300B-A47B."""
    settings = {"moe_num_shared_experts": 0, "tie_word_embeddings": False}
    model = SavedModel(tmp_path / "hf", "ernie4_5_moe", **settings)
    folder = copy_config(model.folder, tmp_path / "paddle")
    edit_json(folder / "config.json", [*settings, "moe_layer_end_index"], moe_gate="topk")
    save_shards(folder, paddle_state(model.weights))
    assert answer(folder) == model.answer


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moe_num_shared_experts": 0}, r"shared_experts\.\w+\.weight, but config.json implies no"),
        ({"moe_num_shared_experts": 1}, r"shared_experts\.up_gate_proj\.weight has shape"),
        ({"moe_num_experts": 16}, r"mlp\.gate\.weight has shape \[32, 32\]"),
        ({"moe_layer_start_index": 0}, r"lacks model\.layers\.0\.mlp\.gate\.weight"),
    ],
)
def test_a_config_with_other_experts_is_refused(ernie, folder, change, message):
    save_whole(folder, paddle_state(ernie.weights))
    edit_json(folder / "config.json", **change)
    with pytest.raises(TandemError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_other_families_answer_alike_from_unfused_ranks(tmp_path, family):
    model = SavedModel(tmp_path / "hf", family)
    folder = copy_config(model.folder, tmp_path / "paddle")
    save_ranks(folder, model.weights, 2, prefix=family)
    assert answer(folder) == model.answer


@pytest.mark.parametrize("family", ["ernie4_5_moe", "qwen3_moe", "deepseek_v3"])
def test_experts_that_transformers_saved_stacked_load_alike(tmp_path, family):
    apart, stacked = tmp_path / "apart", tmp_path / "stacked"
    model = save_random_model(apart, family, hidden_size=32, moe_intermediate_size=32)
    model.save_pretrained(stacked, save_original_format=False)
    weights = load_file(path := stacked / "model.safetensors")
    assert not any(re.search(r"experts\.\d", name) for name in weights)
    assert answer(stacked) == answer(apart) and digest(stacked) == digest(apart)

    name = "model.layers.1.mlp.experts.down_proj"
    save_file(weights | {name: weights[name][:-1]}, path)
    with pytest.raises(TandemError, match=r"down_proj of shape \[7, 32, 32\] lacks expert 7"):
        open_checkpoint(stacked)
