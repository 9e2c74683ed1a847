"""Checks the ops that need running requests, through whole engines with a tiny model."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tandem.commands.doctor.reference import (
    END,
    END_THINK,
    THINK,
    VOCAB,
    TinyLatentModel,
    TinyModel,
    require,
)
from tandem.core.sampling_params import SamplingParams
from tandem.llm import LLM
from tandem.ops.attention import QKVLayout
from tandem.ops.backend import Backend

_TOKENS = 40
_GREEDY: dict[str, Any] = {"temperature": 0, "max_tokens": _TOKENS, "ignore_eos": True}


class EngineChecks:
    def __init__(self, backend: Backend, scratch: Path) -> None:
        self._backend = backend
        self._plain = TinyModel(scratch / "plain")
        self._predictable = TinyModel(scratch / "predictable", is_predictable=True)
        self._latent = TinyLatentModel(scratch / "latent")
        self._tolerance = 0.2 if backend.device == "cuda" else 1e-3  # of a logprob
        rng = np.random.default_rng(0)
        self._prompts = [rng.integers(3, VOCAB, size).tolist() for size in (1, 17, 100)]

    def by_name(self) -> dict[str, Callable[[], str]]:
        return {
            "tiny model": self.model,
            "MLA, MoE": self.latent_cache,
            "qk_mean_squares": self.mean_squares,
            "int8 cache": lambda: self.quantized_cache("int8", rounding=0.05),
            "fp8 cache": lambda: self.quantized_cache("fp8", rounding=0.2),
            "top_logprobs": self.top_logprobs,
            "sample": self.sample,
            "penalize": self.penalize,
            "reasoning budget": self.think,
            "n-gram drafts": self.ngram_drafts,
            "MTP drafts": self.mtp_drafts,
        }

    def model(self) -> str:
        errors = _logprob_errors(self._llm, self._plain, self._prompts)
        return self._require_close(
            "pack, rope_cache, attention, verify, stop, update, step", errors
        )

    def latent_cache(self) -> str:
        errors = _logprob_errors(self._load(self._latent), self._latent, self._prompts[1:2])
        ops = "cache_latents, latent_attention, moe_route, moe_gemm, moe_combine"
        return self._require_close(ops, errors)

    def mean_squares(self) -> str:
        device = self._backend.open(1)
        qkv, out = device.zeros([3, 4 * 64], device.activations), device.zeros([3, 2], "float32")
        heads = np.tile(np.repeat(np.array([1, 3, 2, 7], np.float32), 64), 3).view(np.uint32)
        is_bfloat16 = device.activations == "bfloat16"
        device.write(qkv, (heads >> 16).astype(np.uint16) if is_bfloat16 else heads)
        device.kernels.qk_mean_squares(qkv, QKVLayout(), 1, 64, out, 3)
        require(np.allclose(device.fetch(out).view(np.float32), [5, 4] * 3), "its sums are wrong")
        return "gives the mean squares of queries and keys"

    def quantized_cache(self, dtype: str, rounding: float) -> str:
        llm = self._load(self._plain, kv_cache_dtype=dtype)
        errors = _logprob_errors(llm, self._plain, self._prompts[1:2])
        return self._require_close("rope_cache, attention", errors, rounding)

    def top_logprobs(self) -> str:
        prompt = self._prompts[-1]
        [result] = self._llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=2))
        exact = self._plain.logprobs(prompt[:-1])
        got = [[logprob, *(value for _, value in top)] for logprob, top in result.prompt_logprobs]
        expected = np.column_stack([exact[range(len(exact)), prompt[1:]], -np.sort(-exact)[:, :2]])
        return self._require_close(
            "gather_prompt_targets, top_logprobs", list((got - expected).flat)
        )

    def sample(self) -> str:
        draws, prompt = 400, self._prompts[0]
        params = [SamplingParams(seed=i, max_tokens=1, top_k=50) for i in range(draws)]
        ids = [r.outputs[0].token_ids[0] for r in self._llm.generate([prompt] * draws, params)]
        [exact] = self._plain.logprobs(prompt)
        kept = np.sort(exact)[-50:]
        require(exact[ids].min() > kept[0] - self._tolerance, "it drew from outside the top 50")
        expected = np.average(kept, weights=np.exp(kept))
        require(abs(exact[ids].mean() - expected) < 0.2, "the draws have the wrong distribution")
        return f"{draws} draws follow the distribution"

    def penalize(self) -> str:
        pattern = "[a-f]{8}-[0-9]{8}"
        biased = SamplingParams(logit_bias={9: 100, 8: 50}, bad_token_sequences=((9, 9),))
        guided = SamplingParams.model_validate(
            {"structured_outputs": {"regex": pattern}, "max_tokens": _TOKENS}
        )
        first, second = (r.outputs[0] for r in self._llm.generate([[5], [5]], [biased, guided]))
        require(first.token_ids == [9, 8] * 8, "biases and bans were not applied")
        require(re.fullmatch(pattern, second.text), "a grammar's masks were not applied")
        return "biases, bans and a grammar's masks hold"

    def think(self) -> str:
        params = SamplingParams(
            reasoning_max_tokens=3, logit_bias={9: 100, END: -100}, max_tokens=5
        )
        ids = self._llm.generate([THINK], params)[0].outputs[0].token_ids
        require(ids == [9, 9, 9, END_THINK, 9], "the reasoning did not end at its budget")
        return "reasoning ends at its budget"

    def ngram_drafts(self) -> str:
        llm = self._load(self._plain, speculative="ngram")
        [result] = llm.generate([9] * 4, SamplingParams(logit_bias={9: 100}, **_GREEDY))
        require(result.outputs[0].token_ids == [9] * _TOKENS, "drafts changed the answer")
        return _require_accepted(llm, "draft_ngram")

    def mtp_drafts(self) -> str:
        llm = self._load(self._predictable, speculative="mtp")
        llm.generate(self._prompts[1:], SamplingParams(**_GREEDY))
        return _require_accepted(
            llm, "begin_drafts, concat_rms_norm, draft, save_hidden_states, load_hidden_states"
        )

    @cached_property
    def _llm(self) -> LLM:
        return self._load(self._plain)

    def _load(self, model: TinyModel, **settings: Any) -> LLM:
        sizes = {"num_blocks": 64, "max_num_seqs": 8, "max_num_batched_tokens": 64}
        placement = {"device": self._backend.device, "tensor_library": self._backend.library}
        return LLM(
            model.folder,
            num_threads=2,
            adaptive_speculation=False,
            **sizes,
            **placement,
            **settings,
        )

    def _require_close(self, ops: str, errors: list[float], rounding: float = 0) -> str:
        text = f"logprobs differ from NumPy's by {np.abs(errors).max():.1e} ({ops})"
        require(np.abs(errors).max() < self._tolerance + rounding, text)
        return text


def _logprob_errors(llm: LLM, model: TinyModel, prompts: list[list[int]]) -> list[float]:
    """How far each greedy token's logprob is from its exact one, and from the best."""
    errors = []
    for result in llm.generate(prompts, SamplingParams(**_GREEDY)):
        [output], prompt = result.outputs, result.prompt_token_ids
        require(len(output.token_ids) == _TOKENS, "a request did not get its tokens")
        exact = model.logprobs(prompt + output.token_ids)[len(prompt) - 1 : -1]
        errors += list(output.token_logprobs - exact[range(_TOKENS), output.token_ids])
        errors += list(output.token_logprobs - exact.max(-1))
    return errors


def _require_accepted(llm: LLM, ops: str) -> str:
    """A few drafts may be rejected, since rounding can break a near tie either way."""
    counts = llm.draft_counts()
    text = f"{counts.accepted_tokens} of {counts.draft_tokens} drafts were right ({ops})"
    require(counts.accepted_tokens > 0.8 * counts.draft_tokens, text)
    return text
