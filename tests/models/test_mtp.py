"""The MTP head against transformers, and how its files are found and checked."""

import itertools
import os
import random
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.numpy import load_file, save_file
from transformers import AutoModelForCausalLM

from tandem import LLM, SamplingParams, TandemError
from tandem.models.loader.mtp_weights import BLOCK, HEAD_FILE, VOCABULARY, save_head
from tests.engine.spec_decode.draft_spy import watch_drafts
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.mtp_heads import random_head, save_predictable_model
from tests.helpers.tiny_models import VOCAB, save_random_model

MTP_SETTINGS = {
    "speculative": "mtp",
    "adaptive_speculation": False,
    "num_blocks": 64,
    "max_num_seqs": 8,
}
QUERY = f"{BLOCK}.self_attn.q_proj.weight"


def reference_logits(model, head, tokens, drafts):
    """The logits of transformers' head after the tokens, the last `drafts` of which it drafted."""
    from transformers.cache_utils import MtpCache

    ids, known = torch.tensor([tokens]), len(tokens) - drafts
    states, cache = model.model(ids[:, : known - 1]).last_hidden_state, MtpCache(config=head.config)
    for span in (slice(1, known), *(slice(i, i + 1) for i in range(known, len(tokens)))):
        positions = torch.arange(len(tokens))[None, span]
        states = head.forward_layer(0, states, positions, cache, input_ids=ids[:, span])[:, -1:]
    return head.shared_head(states)[0, 0]


def collect_drafts(folder, **settings):
    """(context, drafts at its end, logits) of each draft, over prompts that cross every edge."""
    llm = LLM(
        folder, num_speculative_tokens=3, max_num_batched_tokens=50, **MTP_SETTINGS | settings
    )
    seen, engine, rng = [], llm._engine, random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 15, 16, 17, 150)]
    with pytest.MonkeyPatch.context() as patch:
        watch_drafts(patch, engine.pool.device, lambda *draft: seen.append(draft))
        llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    assert {drafts for _, drafts, _ in seen} == {0, 1, 2}
    return seen


def assert_close(logits, expected, tolerance):
    error = np.abs(np.array(logits) - np.array(expected)).max()
    print(f"largest difference in a logit: {error:.2g}")
    assert error <= tolerance


@pytest.mark.parametrize(("reduced", "first_with_experts"), [(False, 9), (True, 9), (False, 1)])
def test_the_heads_logits_agree_with_transformers(tmp_path, backend, reduced, first_with_experts):
    pytest.importorskip("transformers", "5.27")
    from transformers.modeling_layers import MtpModel

    settings = {"moe_layer_start_index": first_with_experts, "num_mtp_layers": 1}
    save_random_model(tmp_path, "ernie4_5_moe", **settings)
    weights, head = tmp_path / "model.safetensors", random_head(tmp_path)
    save_file(load_file(weights) | head, weights, {"format": "pt"})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    reference = MtpModel.from_pretrained(model)
    ids = np.arange(0, VOCAB, 3 if reduced else 1, dtype=np.int32)
    seen = collect_drafts(tmp_path, mtp_weights=save_head(tmp_path, head, ids) if reduced else None)
    with torch.no_grad():
        expected = [reference_logits(model, reference, *draft[:2]).numpy()[ids] for draft in seen]
    assert_close([draft[2] for draft in seen], expected, TOLERANCE[backend.device])


@pytest.mark.gpu
def test_a_gpus_head_agrees_with_the_cpus(tiny_llama, tmp_path):
    head = save_head(tmp_path, random_head(tiny_llama), np.arange(0, VOCAB, 3, dtype=np.int32))
    gpu, cpu = (
        {
            draft[:2]: draft[2]
            for draft in collect_drafts(tiny_llama, mtp_weights=head, device=device)
        }
        for device in ("cuda", "cpu")
    )
    both = gpu.keys() & cpu.keys()  # a near tie may send them different ways
    assert len(both) > len(cpu) / 2
    assert_close([gpu[key] for key in both], [cpu[key] for key in both], TOLERANCE["cuda"])


@pytest.mark.parametrize("speculative", ["mtp", "ngram"])
def test_drafting_requests_agree_with_transformers(tmp_path, backend, speculative):
    """On a GPU, through graphs of every width, with preemption."""
    reference = save_predictable_model(tmp_path, noise=0.1)
    llm = LLM(tmp_path, speculative=speculative, num_speculative_tokens=4, num_blocks=24)
    widths = itertools.cycle([5, 3, 1, 4, 2])
    llm._engine.scheduler._width = lambda decodes: next(widths) if decodes else 1
    params = SamplingParams(temperature=0, max_tokens=100, ignore_eos=True)
    results = llm.generate([[i, i + 1, i + 2] for i in range(12)], params)
    results += llm.generate(results[0].prompt_token_ids + results[0].outputs[0].token_ids, params)
    assert_agrees(reference, results, TOLERANCE[backend.device])
    assert min(llm.draft_counts().accepted_by_position) > 10
    assert llm._engine.report({}).counters.preemptions > 0


def test_a_head_that_is_always_right_has_every_draft_accepted(tmp_path):
    save_predictable_model(tmp_path, noise=0)
    llm = LLM(tmp_path, num_speculative_tokens=4, **MTP_SETTINGS)
    llm.generate([[3, 4], [5] * 40], SamplingParams(max_tokens=41, ignore_eos=True, seed=1))
    assert llm.draft_counts().accepted_by_position == (16, 16, 16, 16)


def test_a_head_loads_from_a_folder_or_a_file_however_it_was_saved(tmp_path):
    save_predictable_model(tmp_path / "whole", noise=0.1)
    tensors = load_file(tmp_path / "whole/model.safetensors")
    head = {name: values for name, values in tensors.items() if "mtp" in name}
    shutil.copytree(tmp_path / "whole", tmp_path / "bare")
    save_file(
        {n: v for n, v in tensors.items() if n not in head}, tmp_path / "bare/model.safetensors"
    )
    save_head(tmp_path, head, np.arange(VOCAB, dtype=np.int32))
    rounded = {n.removeprefix("model."): torch.tensor(v).bfloat16() for n, v in head.items()}
    safetensors.torch.save_file(rounded, tmp_path / "other.safetensors")

    def counts(model, location):
        llm = LLM(tmp_path / model, mtp_weights=location, **MTP_SETTINGS)
        llm.generate([3, 4], SamplingParams(max_tokens=60, ignore_eos=True, seed=1))
        return llm.draft_counts()

    own = counts("whole", None)
    assert own.accepted_tokens > 10
    for location in ("", HEAD_FILE, "other.safetensors", "whole"):
        assert counts("bare", tmp_path / location) == own


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({QUERY: np.zeros((64, 128), np.float32)}, rf"{QUERY} has shape \[64, 128\].*\[256, 128\]"),
        ({QUERY: None}, rf"lacks {QUERY} of shape \[256, 128\]"),
        ({f"{BLOCK}.mlp.up_proj.bias": np.zeros(200)}, r"up_proj.bias of shape \[200\] has no"),
        ({VOCABULARY: np.int32([0, VOCAB])}, f"has ids from 0 to {VOCAB}"),
        ({VOCABULARY: np.float32([0, 1])}, "must be a list of token ids"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tiny_llama, tmp_path, change, message):
    head = random_head(tiny_llama) | change
    save_file({name: x for name, x in head.items() if x is not None}, tmp_path / HEAD_FILE)
    with pytest.raises(TandemError, match=message):
        LLM(tiny_llama, mtp_weights=tmp_path, **MTP_SETTINGS)


def test_a_missing_damaged_or_newer_head_is_refused(tiny_llama, tmp_path):
    def refusal(location):
        with pytest.raises(TandemError) as error:
            LLM(tiny_llama, mtp_weights=location, **MTP_SETTINGS)
        return str(error.value)

    assert "has no MTP head; name one with --mtp-weights" in refusal(None)
    assert "there is no file or folder" in refusal(tmp_path / "nowhere")
    assert f"{tmp_path} has no MTP head" in refusal(tmp_path)
    save_file(random_head(tiny_llama), tmp_path / HEAD_FILE, {"tandem_mtp_version": "2"})
    assert "has format version '2'" in refusal(tmp_path)
    os.truncate(tmp_path / HEAD_FILE, 5000)
    assert "is damaged" in refusal(tmp_path)
