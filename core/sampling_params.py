"""The sampling parameters of a request, with their defaults and limits."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from tandem.core.json_types import (
    JsonObject,
    check_key_count,
    check_value_count,
    count_values,
    parse_json,
)

# The capacity of a row of the batch; csrc/batch.h has the same numbers.
MAX_END_TOKENS = 128
MAX_BIASES = 512
MAX_PHRASE_TOKENS = 2048
MAX_TOP_LOGPROBS = 20

MAX_GRAMMAR_CHARACTERS = 1 << 20
_MAX_ITEMS = {
    "allowed_token_ids": 1 << 19,  # twice the largest vocabulary
    "logit_bias": MAX_BIASES,
    "bad_words": MAX_PHRASE_TOKENS,
    "stop": 64,
    "stop_token_ids": MAX_END_TOKENS // 2,
}
_CONSTRAINTS = ("json_schema", "json_object", "regex", "choice", "grammar")
# Patterns that allow a space and allow nothing, which is all that our JSON has between its parts.
_OPTIONAL_SPACE = re.compile(r"( |\\s|\[(?!\^)[^]]*( |\\s)[^]]*\])([*?]|\{0,([1-9]\d*)?\})")

Phrases = tuple[Annotated[tuple[int, ...], Field(min_length=1)], ...]
ShortText = Annotated[str, Field(min_length=1, max_length=1024)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StructuredOutputs(BaseModel):
    """What the answer must look like. Exactly one of the first five fields is set."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    json_schema: JsonObject | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = Field(default=None, max_length=MAX_GRAMMAR_CHARACTERS)
    choice: list[str] | None = Field(default=None, min_length=1, fail_fast=True)
    grammar: str | None = Field(default=None, max_length=MAX_GRAMMAR_CHARACTERS)  # GBNF or Lark
    disable_additional_properties: bool = False
    # vLLM's other options, with the values that ask for nothing more.
    disable_any_whitespace: bool = False
    whitespace_pattern: str | None = Field(default=None, max_length=256)
    structural_tag: None = None

    _check_key_count = model_validator(mode="before")(check_key_count)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _as_object(cls, schema: object) -> object:
        if isinstance(schema, str):
            schema = parse_json(schema.encode())
            check_value_count("the schema", count_values(schema))
        return schema

    @field_validator("whitespace_pattern")
    @classmethod
    def _allows_our_spaces(cls, pattern: str | None) -> str | None:
        if pattern is not None and not _OPTIONAL_SPACE.fullmatch(pattern):
            raise ValueError(
                "whitespace_pattern is not supported, since JSON always has one space after each "
                "comma and colon, and no other; leave it out"
            )
        return pattern

    @field_validator("structural_tag", mode="before")
    @classmethod
    def _no_structural_tag(cls, tag: object) -> None:
        if tag is not None:
            raise ValueError("structural_tag is not supported; use strict tools, or a grammar")

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if sum(getattr(self, name) not in (None, False) for name in _CONSTRAINTS) != 1:
            raise ValueError("it needs exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(BaseModel):
    """docs/api.md describes each field."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    n: int = Field(default=1, ge=1, le=16384)  # for `LLM`; a request's body has its own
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
        default={}, max_length=_MAX_ITEMS["logit_bias"]
    )
    allowed_token_ids: tuple[int, ...] | None = Field(default=None, min_length=1, fail_fast=True)
    bad_token_sequences: Phrases = ()
    bad_words: tuple[ShortText, ...] = ()
    stop: tuple[ShortText, ...] = Field(default=(), max_length=_MAX_ITEMS["stop"])
    stop_token_ids: tuple[int, ...] = Field(default=(), max_length=_MAX_ITEMS["stop_token_ids"])
    stop_token_sequences: Phrases = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: TopCount | None = None
    prompt_logprobs: TopCount | None = None
    cache_salt: ShortText | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1, lt=2**63)  # -1: what fits
    truncation_side: Literal["left", "right"] | None = None  # the side that is cut off
    enable_thinking: bool | None = None
    reasoning_max_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    structured_outputs: StructuredOutputs | None = None

    @field_validator(*_MAX_ITEMS, mode="before")
    @classmethod
    def _refuse_too_many(cls, items: object, info: ValidationInfo) -> object:
        """Pydantic would first make an error for each bad item, and hold the GIL meanwhile."""
        limit = _MAX_ITEMS[str(info.field_name)]
        if isinstance(items, list | tuple | dict) and len(items) > limit:
            raise ValueError(f"it has {len(items):,} items, and the limit is {limit:,}")
        return items

    @field_validator("stop", mode="before")
    @classmethod
    def _as_tuple(cls, stop: object) -> object:
        if isinstance(stop, str):
            return (stop,) if stop else ()
        if isinstance(stop, list | tuple):
            return tuple(text for text in stop if text != "")
        return () if stop is None else stop

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _leaves_a_token(cls, length: int | None) -> int | None:
        if length == 0:
            raise ValueError("it would leave no prompt; give 1 or more, or -1 for all that fit")
        return length

    @field_validator("bad_token_sequences", "stop_token_sequences", mode="wrap")
    @classmethod
    def _fits_a_row(cls, given: object, validate: ValidatorFunctionWrapHandler) -> Phrases:
        """Also before validation, for the same reason."""
        if isinstance(given, list | tuple):
            _check_phrase_size(given)
        _check_phrase_size(phrases := validate(given))
        return phrases


def _check_phrase_size(phrases: Sequence[object]) -> None:
    size = len(phrases) + sum(len(each) for each in phrases if isinstance(each, list | tuple))
    if size > MAX_PHRASE_TOKENS:
        raise ValueError(
            f"its tokens and sequences number {size:,}, and the limit is {MAX_PHRASE_TOKENS:,}"
        )
