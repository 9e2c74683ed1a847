"""The base classes of request bodies, and the fields that every dialect has.

The names and docstrings of bodies appear in /openapi.json.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError

from tandem.cluster.ingress.api.generate.foreign_fields import (
    CONSTRAINT_ALIASES,
    SAMPLING_ALIASES,
    Unsupported,
    refuse_unsupported,
)
from tandem.cluster.ingress.api.generate.reasoning_fields import ReasoningFields, TokenBudget
from tandem.cluster.ingress.api.generate.request import (
    Chat,
    GenerateRequest,
    Prompts,
    in_clients_names,
)
from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.api.request_log import REQUEST_ID_PATTERN
from tandem.core.errors import RequestError, first_validation_error, short_repr
from tandem.core.json_types import check_value_count, count_values
from tandem.core.sampling_params import SamplingParams

_DIALECT_FIELDS = ("n", "logprobs", "prompt_logprobs")
SAMPLING_FIELDS = [name for name in SamplingParams.model_fields if name not in _DIALECT_FIELDS]
# Fields that may hold any JSON, or lists with no limit of their own.
_OPEN_ENDED_FIELDS = (
    "messages",
    "input",
    "system",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
    "mm_processor_kwargs",
    "response_format",
    "text",
    "output_config",
    "output_format",
    "structured_outputs",
    "guided_json",
    "guided_choice",
    "json_schema",
)

TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
Settings = Mapping[str, tuple[str, Any]]  # by the client's name: ours, and the value or None


@contextmanager
def as_request_error(within: str = "") -> Iterator[None]:
    """`within` is the path of the object that is validated, unless it is the body."""
    try:
        yield
    except ValidationError as error:
        field, reason = first_validation_error(error)
        field = ".".join(filter(None, (within, field)))
        raise RequestError(field, f"{field} {reason}") from None


class Body(BaseModel):
    not_supported: ClassVar[Mapping[str, Unsupported]] = {}
    may_have_media: ClassVar[bool] = False

    model: str | None = None

    @classmethod
    def parse(cls, fields: Json) -> Self:
        refuse_unsupported(fields, cls.not_supported)
        for name in _OPEN_ENDED_FIELDS:
            if name in fields:
                check_value_count(name, count_values(fields[name]))
        with as_request_error():
            return cls.model_validate(fields)


class PromptBody(Body, ReasoningFields):
    @property
    def previous_id(self) -> str | None:
        """The stored response that it continues."""
        return None

    @abstractmethod
    def to_request(self, fields: Json, history: Sequence[bytes]) -> GenerateRequest:
        """`fields` is the body's JSON, and `history` the stored turns up to `previous_id`."""


class GenerationBody(PromptBody):
    """It also takes the fields of SamplingParams."""

    request_id: str | None = Field(default=None, pattern=f"^{REQUEST_ID_PATTERN}$")
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    user: Any = None  # text or a number tells one user from another, and the rest is ignored
    stream: bool = False
    return_token_ids: bool = False
    include_reasoning: bool = True
    max_completion_tokens: int | None = Field(default=None, ge=1)
    thinking_token_budget: TokenBudget | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(default=None, fail_fast=True)
    guided_grammar: str | None = None

    def _request(
        self,
        prompt: Chat | Prompts,
        fields: Json,
        own: Settings,
        defaults: Json,
        names: Mapping[str, str],
    ) -> GenerateRequest:
        """`own` has the dialect's own settings, and `defaults` its defaults, of SamplingParams."""
        given = {name: (name, fields[name]) for name in SAMPLING_FIELDS if name in fields}
        if isinstance(stop := fields.get("stop"), str | list):  # in the form of its aliases
            given["stop"] = ("stop", [stop] if isinstance(stop, str) else stop)
            if not stop:
                del given["stop"]
        for theirs, (ours, value) in {**_foreign_settings(fields), **own}.items():
            if value is None:
                continue
            other, other_value = given.setdefault(ours, (theirs, value))
            if other_value != value:
                raise RequestError(theirs, f"{theirs} cannot go with {other}, which differs")
        overrides = {
            "max_tokens": ("max_completion_tokens", self.max_completion_tokens),
            "reasoning_max_tokens": ("thinking_token_budget", self.thinking_token_budget),
            "temperature": ("do_sample", 0 if fields.get("do_sample") is False else None),
        }
        given |= {ours: pair for ours, pair in overrides.items() if pair[1] is not None}
        if self.reasoning.effort and not self.reasoning_effort:
            names = {**names, "reasoning_effort": "reasoning.effort"}
        names = {**names, **{ours: theirs for ours, (theirs, _) in given.items()}}
        sampling = defaults | {ours: value for ours, (_, value) in given.items()}
        with in_clients_names(names), as_request_error():
            params = SamplingParams.model_validate(sampling)
        return GenerateRequest(
            prompt,
            params,
            self.reasoning_options,
            id=self.request_id,
            priority=self.priority,
            user=self.user,
            names=names,
        )


def _foreign_settings(fields: Json) -> Settings:
    """Clients of llama.cpp send every field, with "", [] or -1 for those that are not set."""
    settings = {
        theirs: (ours, fields[theirs])
        for theirs, ours in SAMPLING_ALIASES.items()
        if fields.get(theirs, "") not in ("", []) and (ours, fields[theirs]) != ("max_tokens", -1)
    }
    if isinstance(truncates := fields.get("truncate"), bool):  # and not a length
        settings["truncate"] = ("truncate_prompt_tokens", -1 if truncates else None)
    for theirs, kind in CONSTRAINT_ALIASES.items():
        value = fields.get(theirs)
        if value is not None and (value != "" or theirs.startswith("guided_")):
            settings[theirs] = ("structured_outputs", {kind: value})
    return settings


def refuse_hosted_tool(path: str, kind: object) -> RequestError:
    return RequestError(
        path,
        f"{path} is of type {short_repr(kind)}, which is not supported: Tandem runs no tool "
        "itself, and calls only functions that have a JSON schema",
    )
