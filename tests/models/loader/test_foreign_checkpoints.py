"""A checkpoint that is not the model that its config.json describes is refused, with the cause."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

from tandem import LLM, TandemError
from tandem.cluster.common.errors import BadCheckpoint
from tandem.cluster.worker.checkpoint_guard import guard_checkpoint
from tandem.models.loader.mtp_weights import BLOCK, HeadNames, MtpWeights
from tandem.models.registry import read_architecture
from tests.cluster.controller.test_reload import reloaded
from tests.helpers.mtp_heads import random_head
from tests.helpers.paddle_checkpoints import (
    copy_config,
    paddle_state,
    save_ranks,
    save_shards,
    save_whole,
)
from tests.helpers.tiny_models import edit_json, save_random_model
from tests.helpers.tiny_vision_models import save_random_ernie_vl, save_random_idefics3
from tests.models.loader.test_paddle_checkpoints import digest

WEIGHTS = "model.safetensors"
ONES = np.ones(64, np.float32)
LAYOUTS = {
    "safetensors": lambda folder, weights: save_file(weights, folder / WEIGHTS),
    "pdparams": lambda folder, weights: save_whole(folder, paddle_state(weights, dtype="float32")),
    "shards": lambda folder, weights: save_shards(folder, paddle_state(weights, dtype="float32")),
    "ranks": lambda folder, weights: save_ranks(folder, weights, 2, dtype="float32"),
}


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def add_tensors(folder, tensors):
    save_file(load_file(folder / WEIGHTS) | tensors, folder / WEIGHTS)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["self_attn.q_norm.weight", "mlp.down_proj.bias"])
def test_another_familys_tensor_is_named_in_every_layout(tiny_llama, tmp_path, layout, name):
    weights = load_file(tiny_llama / WEIGHTS) | {f"model.layers.1.{name}": ONES}
    LAYOUTS[layout](copy_config(tiny_llama, tmp_path), weights)
    with pytest.raises(TandemError, match=rf"layers\.1\.{name}, but config.json implies no such"):
        digest(tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_buffers_and_heads_pass_in_every_layout(tiny_llama, tmp_path, layout):
    tables = ["inv_freq", "cos_cached", "sin_cached"]
    extras = {f"model.layers.0.self_attn.rotary_emb.{table}": ONES for table in tables}
    extras |= {"model.rotary_emb.inv_freq": ONES, **random_head(tiny_llama)}
    LAYOUTS[layout](copy_config(tiny_llama, tmp_path), load_file(tiny_llama / WEIGHTS) | extras)
    assert digest(tmp_path) == digest(tiny_llama)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "qwen3_moe", "ernie4_5", "ernie4_5_moe", "deepseek_v3"]
)
def test_a_layer_too_many_is_refused_but_a_head_is_not(tmp_path, family):
    save_random_model(tmp_path, family, num_hidden_layers=3)
    expected = digest(tmp_path)
    add_tensors(tmp_path, random_head(tmp_path))
    assert digest(tmp_path) == expected
    edit_json(tmp_path / "config.json", num_hidden_layers=2)
    with pytest.raises(TandemError, match=r"has model\.layers\.2\..*, nor .* and \d+ more\. Use"):
        digest(tmp_path)


@pytest.mark.parametrize(
    ("save", "depth"),
    [(save_random_ernie_vl, "depth"), (save_random_idefics3, "num_hidden_layers")],
)
def test_a_tower_that_is_deeper_than_its_config_is_refused(tmp_path, save, depth):
    save(tmp_path)
    expected = digest(tmp_path)
    add_tensors(tmp_path, {"model.vision_model.embeddings.position_ids": np.arange(4)})
    assert digest(tmp_path) == expected
    vision = json.loads((tmp_path / "config.json").read_text())["vision_config"]
    edit_json(tmp_path / "config.json", vision_config=vision | {depth: vision[depth] - 1})
    with pytest.raises(TandemError, match=r"vision_model\..*implies no such tensor"):
        digest(tmp_path)


def test_only_the_tail_layers_that_the_config_removes_pass(tmp_path):
    save_random_model(tmp_path, "ernie4_5_moe", num_hidden_layers=4)
    edit_json(tmp_path / "config.json", num_hidden_layers=3, remove_tail_layer=True)
    with pytest.raises(TandemError, match=r"has model\.layers\.3\."):
        LLM(tmp_path, device="cpu")


def test_an_unused_tensor_stops_a_start_with_ranks_and_a_wake_up(tiny_llama, folder):
    add_tensors(folder, {"score.weight": ONES})
    with pytest.raises(TandemError, match=r"has score\.weight, but"):
        LLM(folder, device="cpu", tensor_parallel_size=2)
    spec = reloaded(tiny_llama, folder)
    with pytest.raises(BadCheckpoint, match=r"has score\.weight, but"), guard_checkpoint(spec):
        pass


def test_two_files_may_repeat_a_tensor_only_with_the_same_values(tiny_llama, folder):
    (folder / WEIGHTS).rename(folder / "epoch1.safetensors")
    norm = load_file(tiny_llama / WEIGHTS)["model.norm.weight"]
    save_file({"model.norm.weight": norm}, folder / "epoch2.safetensors")
    assert digest(folder) == digest(tiny_llama)
    save_file({"model.norm.weight": 2 * norm}, folder / "epoch2.safetensors")
    with pytest.raises(TandemError, match=r"epoch1.*norm\.weight.*epoch2.*with other values"):
        digest(folder)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_classifier_is_refused_by_its_class(tiny_llama, tmp_path, load_format):
    config = AutoConfig.from_pretrained(tiny_llama, tie_word_embeddings=True, num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(TandemError, match="'LlamaForSequenceClassification', which scores text"):
        LLM(tmp_path, device="cpu", load_format=load_format)


@pytest.mark.parametrize("name", ["value_head.weight", "v_head.summary.weight"])
@pytest.mark.parametrize("classes", [["LlamaModel"], None])
def test_a_value_head_passes_only_beside_a_class_that_generates(tiny_llama, folder, name, classes):
    add_tensors(folder, {name: ONES})
    assert reloaded(tiny_llama, folder).weights.digest() == digest(tiny_llama)
    edit_json(folder / "config.json", architectures=classes)
    with pytest.raises(TandemError, match=f"has {name}, and .* looks like a reward model"):
        LLM(folder, device="cpu")


def test_a_model_that_attends_both_ways_is_refused(folder):
    read_architecture(folder, {"is_causal": True})
    edit_json(folder / "config.json", is_causal=False)
    with pytest.raises(TandemError, match="is_causal is false"):
        read_architecture(folder)


@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize(
    "name", ["adapter_config.json", "adapter_model.safetensors", "lora_model_state.pdparams"]
)
def test_a_part_of_an_adapter_is_refused_as_one(tiny_llama, folder, tmp_path, name, has_base):
    adapter = folder if has_base else tmp_path
    (adapter / name).write_text("{}")
    message = rf"holds a LoRA adapter \({name}\).*merge_and_unload"
    lack = "has no adapter_model.safetensors" if has_base else "name_or_path is empty"
    with pytest.raises(TandemError, match=lack if name == "adapter_config.json" else message):
        LLM(adapter, device="cpu")
    spec = reloaded(tiny_llama, adapter)
    with pytest.raises(BadCheckpoint, match=message) as raised, guard_checkpoint(spec):
        pass
    assert ("move it away" in str(raised.value)) == has_base


def test_a_model_that_was_saved_with_its_adapter_attached_is_refused_as_one(folder):
    weights, module = load_file(folder / WEIGHTS), "model.layers.0.self_attn.q_proj"
    weights[f"{module}.base_layer.weight"] = weights.pop(f"{module}.weight")
    save_file(weights | {f"{module}.lora_A.default.weight": ONES}, folder / WEIGHTS)
    with pytest.raises(TandemError, match=r"holds a LoRA adapter \(.*lora_A.*merge_and_unload"):
        digest(folder)


@pytest.mark.parametrize("shards", [1, 3])
def test_the_advice_for_torchs_pickles_gives_the_same_model(tmp_path, monkeypatch, shards):
    state = save_random_model(tmp_path, "llama", tie_word_embeddings=True).state_dict()
    expected = digest(tmp_path)
    (tmp_path / WEIGHTS).unlink()
    torch.save({}, tmp_path / "training_args.bin")
    parts = [f"-{n + 1:05}-of-{shards:05}" for n in range(shards)] if shards > 1 else [""]
    for index, part in enumerate(parts):
        torch.save(dict([*state.items()][index::shards]), tmp_path / f"pytorch_model{part}.bin")
    with pytest.raises(TandemError, match=rf"weights in pytorch_model{parts[0]}\.bin") as raised:
        digest(tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r'python -c "(.*)"', str(raised.value))[1], {})
    assert digest(tmp_path) == expected


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["ernie4_5", "deepseek_v3"])
def test_a_heads_projection_may_lie_either_way(tmp_path, layout, family):
    save_random_model(tmp_path, family)
    architecture, head = read_architecture(tmp_path), random_head(tmp_path)
    name = f"{HeadNames.of(architecture).projection}.weight"
    save_file(head, tmp_path / "usual.safetensors")
    usual = MtpWeights.open(tmp_path / "usual.safetensors", architecture).source

    (folder := tmp_path / "mtp").mkdir()
    changed = head | {name: np.ascontiguousarray(head[name].T)}
    if family == "deepseek_v3" and layout != "safetensors":  # Paddle fuses nothing of it
        save_ranks(folder, changed, 1 + (layout == "ranks"), prefix=family, dtype="float32")
    else:
        LAYOUTS[layout](folder, changed)
    source = MtpWeights.open(tmp_path, architecture).source
    assert np.array_equal(source.weight(name).values(), head[name])
    assert source.digest() == usual.digest()


def test_a_head_may_have_a_rotary_table(tiny_llama, tmp_path):
    head, architecture = random_head(tiny_llama), read_architecture(tiny_llama)
    save_file(head | {f"{BLOCK}.self_attn.rotary_emb.inv_freq": ONES}, tmp_path / WEIGHTS)
    assert all(map(MtpWeights.open(tmp_path, architecture).source.has, head))
