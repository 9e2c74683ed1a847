"""A request to generate, whichever dialect its client speaks."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from tandem.core.errors import RequestError
from tandem.core.sampling_params import SamplingParams
from tandem.text.chat.messages import ChatOptions, Message

_PART_LOCATION = re.compile(r"messages\[\d+\]\.content\[\d+\]")


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    options: ChatOptions


@dataclass(frozen=True)
class Prompts:
    prompts: Sequence[str | Sequence[int]]
    add_special_tokens: bool = True


class ReasoningOptions(NamedTuple):
    """They ask nothing of a model that does not reason, where SamplingParams' fields would fail."""

    effort: str | None = None
    is_wanted: bool = False
    max_tokens: int | None = None


@dataclass(frozen=True)
class GenerateRequest:
    input: Chat | Prompts
    params: SamplingParams
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    n: int = 1
    id: str | None = None  # if the body names one
    priority: int = 0
    user: object = None
    adapter: str = ""  # the digest of the one that its `model` names
    lowers_max_tokens: bool = False  # to what the context holds, in place of an error
    # What the client calls our fields, and the locations of its images, where that differs.
    names: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def in_clients_names(names: Mapping[str, str]) -> Iterator[None]:
    """Makes a RequestError name the field that the client sent."""
    try:
        yield
    except RequestError as error:
        ours = error.field or ""
        theirs = names.get(ours, ours)
        message = _PART_LOCATION.sub(lambda found: names.get(found[0], found[0]), error.message)
        if (theirs, message) == (ours, error.message):
            raise
        if re.match(rf"{re.escape(ours)} (\w+s|cannot|must)\b", message):  # a singular verb
            message = theirs + message.removeprefix(ours)
        elif theirs not in message:
            message = f"{theirs}: {message}"
        raise type(error)(theirs, message) from None
