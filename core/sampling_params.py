"""The sampling parameters of a request, with their defaults and limits."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from tandem.core.json_types import JsonObject

# The capacity of a row of the batch; csrc/batch.h has the same numbers.
MAX_END_TOKENS = 128
MAX_BIASES = 512
MAX_PHRASE_TOKENS = 2048
MAX_TOP_LOGPROBS = 20
_MAX_ITEMS = max(MAX_BIASES, MAX_PHRASE_TOKENS)

Phrases = tuple[Annotated[tuple[int, ...], Field(min_length=1)], ...]
ShortText = Annotated[str, Field(min_length=1, max_length=1024)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StructuredOutputs(BaseModel):
    """What the answer must look like. Exactly one field is set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    json_schema: JsonObject | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_object(cls, schema: object) -> object:
        return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(value not in (None, False) for _, value in self) != 1:
            raise ValueError("it needs exactly one of json, json_object, regex and choice")
        return self


class SamplingParams(BaseModel):
    """docs/api.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(default=16, ge=1)  # None: as many as fit
    min_tokens: int = Field(default=0, ge=0)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float = Field(default=1.0, ge=0, le=100)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    top_p: float = Field(default=1.0, ge=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    top_n_sigma: float = Field(default=0.0, ge=0, le=1000)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_BIASES
    )
    bad_token_sequences: Phrases = ()
    bad_words: tuple[ShortText, ...] = ()
    stop: tuple[ShortText, ...] = Field(default=(), max_length=64)
    stop_token_ids: tuple[int, ...] = Field(default=(), max_length=MAX_END_TOKENS // 2)
    stop_token_sequences: Phrases = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    cache_salt: ShortText | None = None
    enable_thinking: bool | None = None
    reasoning_max_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    structured_outputs: StructuredOutputs | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_huge_values(cls, value: object) -> object:
        """Pydantic would first make an error for each bad item, and hold the GIL meanwhile."""
        if isinstance(value, list | tuple | dict) and (
            len(value) > _MAX_ITEMS
            or sum(len(item) for item in value if isinstance(item, list | tuple)) > _MAX_ITEMS
        ):
            raise ValueError("it has too many items")
        return value

    @field_validator("stop", mode="before")
    @classmethod
    def _as_tuple(cls, stop: object) -> object:
        if isinstance(stop, str):
            return (stop,) if stop else ()
        return () if stop is None else stop

    @field_validator("bad_token_sequences", "stop_token_sequences")
    @classmethod
    def _fits_a_row(cls, phrases: Phrases) -> Phrases:
        if sum(len(phrase) + 1 for phrase in phrases) > MAX_PHRASE_TOKENS:
            raise ValueError(f"tokens and sequences together may number {MAX_PHRASE_TOKENS:,}")
        return phrases
