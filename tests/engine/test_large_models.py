"""Experts, quantization and latent caches give the same answer in any batch or history.

A GPU runs them under --deterministic.
"""

from collections import Counter

import pytest
from safetensors.numpy import load_file, save_file

from tandem import SamplingParams
from tests.engine.simulation import Cluster, make_engine
from tests.engine.test_one_answer import LIMITS, plain_answers, random_history, text_paths
from tests.helpers.mtp_heads import random_head, save_predictable_model
from tests.helpers.pangu_reference import Pangu
from tests.helpers.tiny_models import save_random_model


@pytest.mark.parametrize(
    ("family", "dtype", "quantization"),
    [
        ("llama", "int8", "wint4"),
        ("llama", "fp8", None),
        ("pangu", "auto", None),
        ("pangu", "int8", "wint8"),
        ("ernie4_5_moe", "auto", "wint4"),
    ],
)
def test_no_history_changes_a_bit(tmp_path, backend, family, dtype, quantization):
    if family == "llama":
        save_predictable_model(tmp_path, noise=0.15)
    elif family == "ernie4_5_moe":
        save_random_model(tmp_path, family)
        weights = tmp_path / "model.safetensors"
        save_file(load_file(weights) | random_head(tmp_path), weights)
    else:
        Pangu(tmp_path, attention_kv_lora_dim=512 if backend.device == "cuda" else 48)
    settings = {"device": backend.device, "kv_cache_dtype": dtype, "quantization": quantization}
    answers, totals = plain_answers(tmp_path, count=18, **settings), Counter()
    for seed in range(24):
        drafting = {"speculative": "mtp" if seed % 3 else None, "adaptive_speculation": False}
        scheduler = random_history(
            tmp_path, answers, seed, deterministic=True, **drafting, **settings
        )
        totals.update(text_paths(scheduler), accepted=scheduler.drafts.accepted_tokens)
        if seed >= 5 and min(totals.values()):
            break
    assert min(totals.values()) > 0, f"the histories missed a path: {totals}"


@pytest.mark.parametrize(
    ("family", "dtype", "token_bytes"),
    [
        ("llama", "int8", 2 * 2 * (64 + 4)),
        ("llama", "fp8", 2 * 2 * (64 + 4)),
        ("pangu", "auto", (512 + 64) * 4),
        ("pangu", "int8", 512 + 4 + 64 * 4),
    ],
)
def test_a_handoff_moves_only_the_small_form(tiny_llama, tmp_path, family, dtype, token_bytes):
    Pangu(tmp_path)
    folder = tiny_llama if family == "llama" else tmp_path
    cluster = Cluster(*(make_engine(folder, num_blocks=4, kv_cache_dtype=dtype) for _ in range(2)))
    cluster.submit(LIMITS.make_request([5] * 32, SamplingParams(max_tokens=2, ignore_eos=True)))
    cluster.settle()
    assert cluster.decode.role.kv_receiver.bytes_received == {"object_store": 32 * 2 * token_bytes}
