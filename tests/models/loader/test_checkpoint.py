"""Hugging Face checkpoints load however they were saved, and damaged ones are refused."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem import LLM, SamplingParams, TandemError
from tandem.ops.tensor_library import open_library
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.tiny_models import VOCAB, edit_json, save_random_model

PARAMS = SamplingParams(seed=0, max_tokens=10)
WEIGHTS = "model.safetensors"


def answer(folder, **settings):
    llm = LLM(folder, device="cpu", num_blocks=8, **settings)
    return llm.generate(list(range(3, 40)), PARAMS)[0].outputs[0]


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "a model's copy")


def rewrite_weights(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(weights), folder / WEIGHTS)


def test_shards_load_with_or_without_their_index(tiny_llama, tmp_path):
    save_random_model(tmp_path, "llama", shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert answer(tmp_path) == answer(tiny_llama)
    (tmp_path / f"{WEIGHTS}.index.json").unlink()
    assert answer(tmp_path) == answer(tiny_llama)


def test_a_missing_shard_is_named(tmp_path):
    save_random_model(tmp_path, "llama", shard_size="300KB")
    (shard := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(TandemError, match=f"{shard.name} is missing"):
        answer(tmp_path)


@pytest.mark.parametrize("library", ["paddle", "torch"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_float_type_loads_alike_with_either_library(folder, dtype, library):
    rewrite_weights(folder, lambda w: {name: x.half().bfloat16() for name, x in w.items()})
    expected = answer(folder)
    rewrite_weights(folder, lambda w: {name: x.to(dtype) for name, x in w.items()})
    assert answer(folder, tensor_library=library) == expected


@pytest.mark.parametrize("library", ["paddle", "torch"])
@pytest.mark.parametrize("dtype", ["u2", "f2", "f4"])
def test_rows_of_every_float_type_can_be_picked(library, dtype):
    """As ranks and a head with few tokens do, before the matrix is converted."""
    library, values = open_library(library, "cpu"), np.arange(6, dtype="f4").reshape(3, 2)
    stored = (values.view("u4") >> 16 if dtype == "u2" else values).astype(dtype)
    rows = library.rows(library.from_numpy(stored), [2, 0])
    assert library.cast(rows, "float32").tolist() == [[4, 5], [0, 1]]


@pytest.mark.parametrize("saved_as", ["both names", "lm_head only", "no prefix"])
def test_a_tied_model_loads_however_its_matrix_was_saved(tmp_path, saved_as):
    save_random_model(tmp_path, "llama", tie_word_embeddings=True)
    expected = answer(tmp_path)

    def resave(weights):
        if saved_as == "no prefix":
            return {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        take = weights.get if saved_as == "both names" else weights.pop
        head = take("model.embed_tokens.weight").clone()
        return weights | {"lm_head.weight": head}

    rewrite_weights(tmp_path, resave)
    assert answer(tmp_path) == expected


def test_a_shipped_head_that_differs_from_the_embedding_is_used(tiny_llama, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert answer(folder) == answer(tiny_llama)


def test_a_bias_on_the_logits_is_refused(folder):
    rewrite_weights(folder, lambda weights: weights | {"lm_head.bias": torch.ones(VOCAB)})
    with pytest.raises(TandemError, match=r"lm_head\.bias, which is not supported"):
        answer(folder)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_end_tokens_count_from_either_file(folder, name):
    free = answer(folder).token_ids
    edit_json(folder / name, eos_token_id=[330, free[3]])
    stopped = answer(folder)
    assert (stopped.token_ids, stopped.finish_reason) == (free[:4], "stop")


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
def test_older_and_newer_configs_give_the_same_logits(tiny_llama, folder, type_key):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 128}
    config = folder / "config.json"
    edit_json(config, rope_parameters={"rope_type": "yarn", "rope_theta": 777.0, **scaling})
    newer = answer(folder)
    edit_json(
        config, ["rope_parameters"], rope_theta=777, rope_scaling={type_key: "yarn", **scaling}
    )
    assert answer(folder) == newer != answer(tiny_llama)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(tiny_llama, folder, encoding):
    config = folder / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode(encoding))
    assert answer(folder) == answer(tiny_llama)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "ernie4_5_moe", "moe_k": 65}, "choosing 65 experts of 64 is not"),
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported; these are: llama, "),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope' needs a short_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is invalid.*'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "needs a factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size is required"),
        ({"vocab_size": "many"}, "vocab_size is invalid"),
        ({"num_key_value_heads": 3}, "no multiple of num_key_value_heads"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2.input_layernorm.weight"),
        ({"intermediate_size": 64}, r"shape \[200, 128\], but config.json implies \[64, 128\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(TandemError, match=message):
        answer(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda data: data[:-100], "model.safetensors is damaged"),
        (WEIGHTS, lambda _: b"", "model.safetensors is damaged"),
        (WEIGHTS, lambda _: b"version https://git-lfs.github.com/spec/v1\n", "is damaged"),
        ("config.json", lambda data: data[:-9], "config.json is not valid JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("tokenizer.json", lambda _: b"{}", "tokenizer.json is damaged"),
        ("tokenizer.model", lambda _: b"junk", "tokenizer.model is damaged"),
        ("chat_template.jinja", lambda _: b"{% for %}", "chat template is damaged at line 1"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, message):
    path = folder / name
    path.write_bytes(damage(path.read_bytes() if path.exists() else b""))
    with pytest.raises(TandemError, match=message):
        answer(folder)


def test_a_library_that_has_changed_is_not_taken_for_a_damaged_file(folder, monkeypatch):
    """tokenizers 1.0 reads the file, but lacks methods that we call."""
    add_tokenizer(folder)
    monkeypatch.setattr("tokenizers.Tokenizer", SimpleNamespace(from_str=lambda _: object()))
    with pytest.raises(TandemError, match=r"^Tandem cannot use tokenizers 0\.\d+") as raised:
        answer(folder)
    assert "damaged" not in str(raised.value)


def test_an_index_cannot_point_outside_its_folder(folder):
    (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    index = {"weight_map": {"lm_head.weight": f"../{WEIGHTS}"}}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index))
    with pytest.raises(TandemError, match="not a file beside it"):
        answer(folder)
