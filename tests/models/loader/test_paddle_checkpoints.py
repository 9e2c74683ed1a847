"""Paddle's files give what Hugging Face's layout of the same weights gives, bit for bit."""

import os
import pickle
import random
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tandem import LLM, SamplingParams, TandemError
from tandem.models.loader import mapped_weight
from tandem.models.loader.checkpoint import Checkpoint, stored_tensors
from tandem.models.registry import read_architecture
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

WHOLE = "model_state.pdparams"
# Square matrices, whose shape does not tell which way round they are.
SQUARE = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256}


class SavedModel:
    def __init__(self, folder, family, **settings):
        save_random_model(folder, family, **settings)
        self.folder, self.weights = folder, load_file(folder / "model.safetensors")
        self.answer = answer(folder)


def answer(folder, **settings):
    """Tokens and logprobs, and how many drafts were right."""
    llm = LLM(folder, device="cpu", num_blocks=8, max_num_seqs=2, **settings)
    params = SamplingParams(seed=0, max_tokens=20, ignore_eos=True)
    output = llm.generate(list(range(3, 40)), params)[0].outputs[0]
    return output.token_ids, output.token_logprobs, llm.draft_counts()


def open_checkpoint(folder):
    return Checkpoint(folder, read_architecture(folder).weight_shapes())


def digest(folder):
    return open_checkpoint(folder).digest()


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    settings = SQUARE | {"use_bias": True, "tie_word_embeddings": False}
    return SavedModel(tmp_path_factory.mktemp("ernie"), "ernie4_5", **settings)


@pytest.fixture
def folder(ernie, tmp_path):
    return copy_config(ernie.folder, tmp_path / "a copy")


def save_stages(folder, weights):
    for rank in range(2):
        state = paddle_state(weights, rank, 2)
        for stage in range(2):
            part = {n: x for n, x in state.items() if ("layers.1." in n) == stage}
            paddle.save(part, str(folder / f"model_state.tp{rank:02}_pp{stage:02}.pdparams"))


def save_arrays(folder, weights, protocol):
    """As NumPy's own pickles, with the matrices in column-major order."""
    arrays = {name: np.asfortranarray(x.numpy()) for name, x in paddle_state(weights).items()}
    others = {"step": np.int64(7), "none": np.zeros(0), "notes": np.array(["a", None])}
    (folder / WHOLE).write_bytes(pickle.dumps(OrderedDict(arrays | others), protocol))


FORMATS = {
    "safetensors in shards": lambda f, w: save_shards(f, paddle_state(w)),
    "safetensors from paddle.save": lambda f, w: paddle.save(
        paddle_state(w), str(f / "model.safetensors"), safetensors=True
    ),
    "protocol 2": lambda f, w: save_whole(f, paddle_state(w), protocol=2),
    "protocol 3": lambda f, w: save_whole(f, paddle_state(w), protocol=3),
    "protocol 4": lambda f, w: save_whole(f, paddle_state(w)),
    "arrays, protocol 2": lambda f, w: save_arrays(f, w, 2),
    "arrays, protocol 5": lambda f, w: save_arrays(f, w, 5),
    "float32": lambda f, w: save_whole(f, paddle_state(w, dtype="float32")),
    "beside other values": lambda f, w: save_whole(f, paddle_state(w) | {"a": np.ones(2), "b": []}),
    "under another name": lambda f, w: paddle.save(paddle_state(w), str(f / "final.pdparams")),
    "pdparams in shards": lambda f, w: save_shards(f, paddle_state(w), "pdparams"),
    "2 ranks": lambda f, w: save_ranks(f, w, 2),
    "4 ranks for 2 KV heads": lambda f, w: save_ranks(f, w, 4),
    "4 ranks, not fused": lambda f, w: save_ranks(f, w, 4, prefix="llama"),
    "ranks and stages": save_stages,
}


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_dense_ernie_answers_alike_however_paddle_saved_it(ernie, folder, file_format):
    FORMATS[file_format](folder, ernie.weights)
    paddle.save({"last_epoch": 3}, str(folder / "scheduler.pdparams"))
    assert answer(folder) == ernie.answer


def test_pytorch_reads_paddles_files_too(ernie, folder):
    save_ranks(folder, ernie.weights, 2)
    assert answer(folder, tensor_library="torch") == ernie.answer


@pytest.mark.parametrize("protocol", [2, 3])
def test_an_array_that_paddle_cut_into_slices_is_whole_again(ernie, folder, protocol, monkeypatch):
    """Paddle cuts at 1 GiB, a constant in its code."""
    from paddle.framework.io_utils import _unpack_saved_dict as cut

    assert 2**30 - 1 in cut.__code__.co_consts
    constants = tuple(50_001 if c == 2**30 - 1 else c for c in cut.__code__.co_consts)
    monkeypatch.setattr(cut, "__code__", cut.__code__.replace(co_consts=constants))
    save_whole(folder, paddle_state(ernie.weights), protocol=protocol)
    assert len(stored_tensors(folder)["lm_head.weight"].spans) == 3
    assert answer(folder) == ernie.answer


@pytest.mark.parametrize("family", ["ernie4_5", "qwen2"])
def test_a_tied_matrix_loads_under_either_name_and_either_way_round(tmp_path, family):
    model = SavedModel(tmp_path / "hf", family, tie_word_embeddings=True)
    prefix, folder = family.removesuffix("4_5"), copy_config(model.folder, tmp_path / "paddle")
    save_ranks(folder, model.weights, 2, prefix=prefix)
    assert answer(folder) == model.answer
    state = paddle_state(model.weights, prefix=prefix)
    embedding = state.pop(name := f"{prefix}.embed_tokens.weight")
    for extra in (
        {"lm_head.weight": embedding},
        {"lm_head.weight": embedding, name: embedding},
        {"lm_head.weight": embedding.T, name: embedding},
    ):
        save_whole(folder, state | extra)
        assert answer(folder) == model.answer
        assert not open_checkpoint(folder).has("lm_head.weight")


def test_the_head_is_found_in_the_checkpoint_or_in_its_subfolder(ernie, folder, tmp_path):
    head = random_head(ernie.folder)
    save_file(head, tmp_path / "head.safetensors")
    mtp = {"speculative": "mtp", "adaptive_speculation": False}

    def result(model, **settings):
        llm = LLM(model, device="cpu", num_blocks=8, max_num_seqs=2, **mtp, **settings)
        return llm._engine.fingerprint.mtp_head

    expected = result(ernie.folder, mtp_weights=tmp_path / "head.safetensors")
    save_ranks(folder, ernie.weights | head, 2, dtype="float32")
    assert result(folder) == expected
    save_ranks(folder, ernie.weights, 2)
    (folder / "mtp").mkdir()
    save_shards(folder / "mtp", paddle_state(head, dtype="float32"), count=1)
    assert result(folder) == result(folder, mtp_weights=folder / "mtp") == expected


def test_the_load_format_chooses_between_two_checkpoints(ernie, folder):
    save_whole(folder, paddle_state(ernie.weights))
    with pytest.raises(TandemError, match=r"has no \.safetensors weights"):
        answer(folder, load_format="safetensors")
    save_shards(folder, paddle_state({name: -x for name, x in ernie.weights.items()}))
    assert answer(folder, load_format="pdparams") == ernie.answer != answer(folder)


def test_the_digest_follows_the_values_and_not_the_layout(ernie, folder, tmp_path):
    save_ranks(folder, ernie.weights, 2, dtype="float32")
    checkpoint = open_checkpoint(folder)
    checkpoint.weight("model.norm.weight").values()
    assert checkpoint.digest() == digest(folder) == digest(ernie.folder)
    changed = {name: values.copy() for name, values in ernie.weights.items()}
    changed["model.layers.1.self_attn.v_proj.weight"][-1, -1] += 1
    save_ranks(folder, changed, 2, dtype="float32")
    assert digest(folder) != digest(ernie.folder)


def test_a_file_that_changes_under_an_open_checkpoint_is_not_read(ernie, folder):
    save_whole(folder, paddle_state(ernie.weights))
    checkpoint = open_checkpoint(folder)
    os.truncate(folder / WHOLE, 1000)
    with pytest.raises(TandemError, match=f"{WHOLE} has changed since it was opened"):
        checkpoint.digest()


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_names_code_is_refused_and_does_not_run(ernie, folder, protocol):
    state = paddle_state(ernie.weights) | {"extra": MakesFolder(folder / "ran")}
    save_whole(folder, state, protocol=protocol)
    with pytest.raises(TandemError, match=f"{WHOLE} names 'posix.mkdir', which could run code"):
        answer(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], r"is damaged \(it ends too early"),
        (lambda data: data[:-1], r"is damaged \(it ends too early"),
        (lambda _: b"", r"is damaged \(not a pickle"),
        (lambda _: b"<!DOCTYPE html>", r"is damaged \(not a pickle"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "is damaged .*git lfs pull"),
        (lambda _: pickle.dumps([1]), "holds no state dict"),
    ],
)
def test_a_damaged_rank_is_named(ernie, folder, damage, message):
    save_ranks(folder, ernie.weights, 2)
    path = folder / "model_state.tp01.pdparams"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(TandemError, match=f"{path.name} {message}"):
        open_checkpoint(folder)


@pytest.mark.parametrize("protocol", [2, 4])
def test_no_changed_byte_makes_a_pickle_fail_in_another_way(tmp_path, protocol):
    state = {"ernie.a.weight": paddle.ones([2, 3]), "ernie.b.weight": paddle.ones([3], "bfloat16")}
    save_whole(tmp_path, state, protocol=protocol)
    data, rng, refusals = (tmp_path / WHOLE).read_bytes(), random.Random(0), 0
    for place in range(len(data)):
        (tmp_path / WHOLE).write_bytes(data[:place] + rng.randbytes(1) + data[place + 1 :])
        try:
            Checkpoint(tmp_path, {"model.a.weight": (3, 2), "model.b.weight": (3,)}).digest()
        except TandemError as error:
            assert str(tmp_path) in str(error)
            refusals += 1
    assert len(data) / 2 < refusals < len(data)


@pytest.mark.parametrize("lost", [[0], [2], [3], [2, 3], [1, 2, 3]])
def test_a_missing_rank_is_named(ernie, folder, lost):
    save_ranks(folder, ernie.weights, 4)
    for rank in lost:
        (folder / f"model_state.tp{rank:02}.pdparams").unlink()
    with pytest.raises(TandemError, match=f"model_state.tp{lost[0]:02}.pdparams is missing"):
        open_checkpoint(folder)


def test_a_missing_shard_is_named_with_or_without_the_index(ernie, folder):
    save_shards(folder, paddle_state(ernie.weights), "pdparams")
    for name in ("model_state-00003-of-00003.pdparams", f"{WHOLE}.index.json"):
        (folder / name).unlink()
        with pytest.raises(TandemError, match=r"00003-of-00003\.pdparams is missing"):
            open_checkpoint(folder)


def test_ranks_left_over_from_an_earlier_save_are_refused(ernie, folder):
    save_ranks(folder, ernie.weights, 4)
    save_ranks(folder, ernie.weights, 2)
    with pytest.raises(TandemError, match=r"embed_tokens.weight has shape \[128, 256\] in 4 ranks"):
        open_checkpoint(folder)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "change",
    [
        {"intermediate_size": 128},
        {"intermediate_size": 512},
        {"num_key_value_heads": 1},
        {"num_key_value_heads": 4},
        {"num_attention_heads": 2},
    ],
)
def test_a_config_that_does_not_fit_fused_or_split_tensors_is_refused(ernie, folder, ranks, change):
    save_ranks(folder, ernie.weights, ranks)
    edit_json(folder / "config.json", **change)
    with pytest.raises(TandemError, match=r"_proj\.(weight|bias) .*but config\.json implies"):
        digest(folder)


def test_weights_that_are_no_floats_are_refused(ernie, folder):
    save_whole(folder, paddle_state(ernie.weights, dtype="int8"))
    with pytest.raises(TandemError, match=r"weight is '\|i1', not BF16, F16 or F32"):
        open_checkpoint(folder)


@pytest.mark.parametrize("kind", ["safetensors", "pdparams", "ranks"])
def test_reading_holds_one_tensor_at_a_time_and_transposes_it_in_chunks(
    ernie, folder, kind, monkeypatch
):
    """benchmarks/loading/host_memory.py measures a whole process."""
    monkeypatch.setattr(mapped_weight, "_CHUNK_VALUES", 20_000)  # which leaves a short last chunk
    if kind == "ranks":
        save_ranks(folder, ernie.weights, 2)
    else:
        save_shards(folder, paddle_state(ernie.weights), kind)
    checkpoint = open_checkpoint(folder)
    tracemalloc.start()
    try:
        checkpoint.digest()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    largest = 2 * 256 * 256  # of 2.3 MB in all
    assert largest < peak < 1.75 * largest
    assert answer(folder) == ernie.answer
