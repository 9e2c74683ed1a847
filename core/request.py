"""A request as the engine sees it, and the checks that it must pass first."""

import secrets
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal

import numpy as np

from tandem.core.errors import ContextLengthError, RequestError, short_repr
from tandem.core.pictures import Picture, rope_origins
from tandem.core.reasoning import Reasoning
from tandem.core.sampling_params import SamplingParams

# "error": a grammar proved too complex. "non_finite": the logits had a NaN or an infinity, and the
# last token is a placeholder that nobody may be shown.
FinishReason = Literal["stop", "length", "error", "non_finite"]
Client = tuple[str, str]  # who shares the cluster with others: an address, and a digest of its user


@dataclass(frozen=True)
class Request:
    """All that an actor needs to go on with a generation, from its start or from anywhere in it."""

    id: str  # new for each attempt, so that a late message cannot be taken for a current one
    tokens: tuple[int, ...]  # the prompt, then any output that exists already
    prompt_length: int
    max_length: int  # prompt and output together
    seed: int
    end_tokens: tuple[int, ...]
    params: SamplingParams
    ingress: str = ""  # the replica that gets the tokens
    name: str = ""  # the id that its client knows, for logs
    priority: int = 0  # lower goes first
    client: Client = ("", "")
    reasoning: Reasoning | None = None
    # What masks the logits: the answer's grammar in llguidance's form, or one mask for all tokens.
    grammar: str | bytes | None = None
    pictures: tuple[Picture, ...] = ()  # in order, each with a token of the prompt on either side
    adapter: str = ""  # the digest of its LoRA adapter

    @property
    def position_offset(self) -> int:
        """Under 3D RoPE, what to add to a token's index after the last picture for its position."""
        return [0, *(offset for *_, offset in rope_origins(self.pictures))][-1]

    def has_pictures_from(self, index: int) -> bool:
        """Whether a picture, or the marker that closes one, lies at that token or later."""
        return bool(self.pictures) and index <= self.pictures[-1].end

    def choices(self, n: int) -> list["Request"]:
        """Choice i has the seed plus i. Only the first scores the prompt."""
        params = self.params.model_copy(update={"prompt_logprobs": None}) if n > 1 else self.params
        others = (
            replace(self, id=f"{self.id}-{i}", seed=(self.seed + i) % 2**64, params=params)
            for i in range(1, n)
        )
        return [self, *others]

    def without_pixels(self) -> "Request":
        """A smaller copy, for a receiver that will not run the vision tower."""
        if not self.pictures:
            return self
        return replace(self, pictures=tuple(replace(p, pixels=b"") for p in self.pictures))


@dataclass(frozen=True)
class RequestLimits:
    """What a model and its KV pool allow. Every `Request` is made and checked here."""

    vocab_size: int
    end_tokens: frozenset[int]
    max_model_len: int
    pool_tokens: int  # what one whole KV pool holds
    lowers_max_tokens: bool = False  # to what fits, in place of an error

    def make_request(
        self, prompt: Sequence[int], params: SamplingParams, prompt_field: str = "prompt"
    ) -> Request:
        """Refuses whatever could stall or crash a batch."""
        max_length = self._max_length(len(prompt), params.max_tokens, prompt_field)
        if params.min_tokens > max_length - len(prompt):
            raise RequestError(
                "min_tokens",
                f"min_tokens is {params.min_tokens:,} but at most {max_length - len(prompt):,} "
                f"tokens may be generated after {prompt_field}; lower it or raise max_tokens",
            )
        self.check_ids(prompt_field, prompt)
        self.check_ids("logit_bias", params.logit_bias)
        self.check_ids("stop_token_ids", params.stop_token_ids)
        self.check_ids("stop_token_sequences", [*chain(*params.stop_token_sequences)])
        self.check_ids("bad_token_sequences", [*chain(*params.bad_token_sequences)])
        end_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else self.end_tokens)}
        return Request(
            id=uuid.uuid4().hex,
            tokens=tuple(prompt),
            prompt_length=len(prompt),
            max_length=max_length,
            seed=secrets.randbits(64) if params.seed is None else params.seed % 2**64,
            end_tokens=tuple(sorted(end_tokens)),
            params=params,
        )

    def token_mask(self, field: str, ids: Sequence[int]) -> bytes:
        """Has bit t % 8 of byte t // 8 set for each token t, in whole 32-bit words."""
        self.check_ids(field, ids)
        bits = np.zeros(-(-self.vocab_size // 32) * 32, bool)
        bits[np.array(ids, np.int32)] = True
        return np.packbits(bits, bitorder="little").tobytes()

    @property
    def max_length(self) -> int:
        return min(self.max_model_len, self.pool_tokens)

    def _max_length(self, prompt: int, max_tokens: int | None, field: str) -> int:
        limit, name, flag = self.max_model_len, "max_model_len is", "--max-model-len"
        if self.pool_tokens < limit:
            limit, name, flag = self.pool_tokens, "the KV pool holds", "--num-blocks"
        if prompt == 0:
            raise RequestError(field, f"{field} has no tokens")
        if prompt >= limit:
            raise ContextLengthError.over(
                limit,
                field,
                f"{field} has {prompt:,} tokens but {name} {limit:,}, output included; "
                f"shorten it or raise {flag}",
            )
        if max_tokens is not None and prompt + max_tokens > limit and not self.lowers_max_tokens:
            raise ContextLengthError.over(
                limit,
                "max_tokens",
                f"max_tokens is {short_repr(max_tokens)} and {field} has {prompt:,} tokens, but "
                f"{name} {limit:,}; ask for at most {limit - prompt:,} or raise {flag}",
            )
        return limit if max_tokens is None else min(prompt + max_tokens, limit)

    def check_ids(self, field: str, ids: Collection[int]) -> None:
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    field,
                    f"{field} has token id {short_repr(token)}, but ids run from 0 to "
                    f"{self.vocab_size - 1}",
                )
