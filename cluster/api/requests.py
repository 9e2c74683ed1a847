"""The bodies of OpenAI's two generation requests."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, Field, StrictInt, ValidationError, field_validator
from pydantic_core import from_json

from tandem.core.errors import RequestError, brief, first_fault
from tandem.core.sampling import SamplingParams
from tandem.text.chat import Message

# Fields that would change the answer, and the values with which they do not. Ignoring them would be
# worse than refusing them. Fields that we do not know at all are ignored, as clients expect.
_NOT_SUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Body(BaseModel):
    default_max_tokens: ClassVar[int | None]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    max_completion_tokens: int | None = Field(default=None, ge=1)

    @classmethod
    def parse(cls, data: bytes) -> tuple[Self, SamplingParams]:
        fields = _json_object(data)
        for name, harmless in _NOT_SUPPORTED.items():
            if name in fields and fields[name] not in harmless:
                raise RequestError(name, f"{name} is not supported; got {brief(fields[name])}")
        sampling = {name: fields[name] for name in SamplingParams.model_fields if name in fields}
        try:
            body = cls.model_validate(fields)
            sampling.setdefault("max_tokens", cls.default_max_tokens)
            if body.max_completion_tokens:
                sampling["max_tokens"] = body.max_completion_tokens
            return body, SamplingParams.model_validate(sampling)
        except ValidationError as error:
            field, fault = first_fault(error)
            raise RequestError(field, f"{field} {fault}") from None


class CompletionBody(Body):
    default_max_tokens = 16

    prompt: str | list[StrictInt]
    logprobs: int | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        is_ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not is_ids and not isinstance(prompt, str):
            raise ValueError("it must be one text or one list of token ids")
        return prompt

    @field_validator("logprobs", mode="plain")
    @classmethod
    def _no_alternatives(cls, count: Any) -> int | None:
        if count != 0:
            raise ValueError("only 0 is supported, which gives the chosen tokens' logprobs")
        return None if count is False else 0


class ChatBody(Body):
    default_max_tokens = None

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    logprobs: bool = False


def _json_object(data: bytes) -> dict[str, Any]:
    """Null means the same as absent."""
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(None, f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise RequestError(None, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}
