"""Request bodies. Those that generate also accept the fields of SamplingParams.

The classes' names and docstrings appear in /openapi.json.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator

from tandem.cluster.ingress.api.request_log import REQUEST_ID_PATTERN
from tandem.core.errors import RequestError, first_validation_error, short_repr
from tandem.core.json_types import check_value_count, count_values
from tandem.core.sampling_params import SamplingParams, TopCount
from tandem.text.chat.messages import MAX_MESSAGES, ChatOptions, Message

MAX_N = 128
MAX_CHOICES = 1024  # n times the number of prompts

# Unsupported fields that would change the answer, each with the values at which it does not.
# Ignoring them would be worse than rejecting them. Unknown fields are ignored, as clients expect.
NeutralValues = dict[str, tuple[object, ...]]
_NOT_SUPPORTED: NeutralValues = {
    "allowed_token_ids": (),
    "audio": (),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "kv_transfer_params": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "spaces_between_special_tokens": (True,),
    "store": (False,),
    "structural_tag": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
SAMPLING_FIELDS = [name for name in SamplingParams.model_fields if "logprobs" not in name]
# Fields that may hold any JSON, or lists with no limit of their own.
_OPEN_ENDED_FIELDS = (
    "messages",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_choice",
)

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


@contextmanager
def _as_request_error(**renamed: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        field, reason = first_validation_error(error)
        field = renamed.get(field, field)
        raise RequestError(field, f"{field} {reason}") from None


class Body(BaseModel):
    not_supported: ClassVar[NeutralValues] = {}

    model: str | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        for name, neutral_values in cls.not_supported.items():
            if name in fields and fields[name] not in neutral_values:
                raise RequestError(name, f"{name} is not supported; got {short_repr(fields[name])}")
        for name in _OPEN_ENDED_FIELDS:
            if name in fields:
                check_value_count(name, count_values(fields[name]))
        with _as_request_error():
            return cls.model_validate(fields)


class TokenizeBody(Body, ChatOptions):
    not_supported = {"chat_template": ()}

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # by default for a prompt, and never for messages
    return_token_strs: bool = False
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    @property
    def thinking_enabled(self) -> bool | None:
        is_off = self.enable_thinking is None and self.reasoning_effort == "none"
        return False if is_off else self.enable_thinking


class DetokenizeBody(Body):
    tokens: TokenIds


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def as_structured_outputs(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise RequestError("response_format", "response_format needs 'json_schema'")
        return {"json": self.json_schema.definition}


class GenerationBody(Body):
    n: int = Field(default=1, ge=1, le=MAX_N)
    request_id: str | None = Field(default=None, pattern=f"^{REQUEST_ID_PATTERN}$")
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    user: Any = None  # text or a number tells one user from another, and the rest is ignored
    best_of: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    max_completion_tokens: int | None = Field(default=None, ge=1)
    thinking_token_budget: int | None = Field(default=None, ge=0, lt=2**31)
    response_format: ResponseFormat = ResponseFormat(type="text")
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(default=None, fail_fast=True)

    def sampling_params(self, fields: dict[str, Any]) -> tuple[SamplingParams, str]:
        """Also returns the field to name in a grammar error."""
        if self.best_of not in (None, 1, self.n):
            raise RequestError("best_of", f"best_of must equal n; got {short_repr(self.best_of)}")
        constraints = {
            "response_format": self.response_format.as_structured_outputs(),
            "structured_outputs": fields.get("structured_outputs"),
        }
        for kind in ("json", "regex", "choice"):
            value = getattr(self, f"guided_{kind}")
            constraints[f"guided_{kind}"] = None if value is None else {kind: value}
        given = [name for name, constraint in constraints.items() if constraint is not None]
        if len(given) > 1:
            raise RequestError(given[1], f"{given[1]} cannot go with {given[0]}")
        field = given[0] if given else "tools"
        aliases = {
            "max_tokens": self.max_completion_tokens,
            "reasoning_max_tokens": self.thinking_token_budget,
            "structured_outputs": constraints.get(field),
        }
        sampling = {name: fields[name] for name in SAMPLING_FIELDS if name in fields}
        sampling |= {name: value for name, value in aliases.items() if value is not None}
        with _as_request_error(structured_outputs=field):
            return SamplingParams.model_validate(self._adjust_sampling(sampling)), field

    def _adjust_sampling(self, sampling: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError


class CompletionBody(GenerationBody):
    not_supported = _NOT_SUPPORTED | {
        "chat_template_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "reasoning_effort": (),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    prompt: list[str | TokenIds]
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True
    max_tokens: int | None = None

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0 and not self.max_completion_tokens

    @field_validator(
        "prompt", mode="plain", json_schema_input_type=str | TokenIds | list[str | TokenIds]
    )
    @classmethod
    def _one_or_many(cls, prompts: Any) -> Any:
        if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
            prompts = [prompts]
        if len(prompts) > MAX_CHOICES:
            raise ValueError(f"it has {len(prompts):,} prompts, and the limit is {MAX_CHOICES:,}")
        for index, prompt in enumerate(prompts):
            is_ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
            if not is_ids and not isinstance(prompt, str):
                if len(prompts) > 1:
                    raise ValueError(f"prompt[{index}] must be a text or a list of token ids")
                raise ValueError("it must be a text, a list of token ids, or a list of those")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_none(cls, count: Any) -> Any:
        return None if count is False else count

    def _adjust_sampling(self, sampling: dict[str, Any]) -> dict[str, Any]:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise RequestError(
                "n",
                f"n is {self.n} for each of {len(self.prompt):,} prompts, which makes {choices:,} "
                f"choices, and the limit is {MAX_CHOICES:,}; lower it or send fewer prompts",
            )
        if self.only_echoes:
            sampling["max_tokens"] = 1  # a request must generate one; it is not returned
        prompt_logprobs = self.logprobs if self.echo else None
        return sampling | {"logprobs": self.logprobs, "prompt_logprobs": prompt_logprobs}


class ChatBody(GenerationBody, ChatOptions):
    not_supported = _NOT_SUPPORTED | {"echo": (False,), "add_special_tokens": (False,)}

    messages: Messages
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: str | None = None

    def _adjust_sampling(self, sampling: dict[str, Any]) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        if self.reasoning_effort == "none":
            sampling.setdefault("enable_thinking", False)
        count = self.top_logprobs if self.logprobs else None
        return {"max_tokens": None, "logprobs": count} | sampling
