"""What `LLM` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tandem.core.output_tokens import TokenScore, TopLogprobs
from tandem.core.request import FinishReason
from tandem.text.output_processor import OutputProcessor
from tandem.text.tool_calls.parser import ToolParser


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True)
class CompletionOutput:
    text: str  # without its tool calls
    token_ids: list[int]
    token_logprobs: list[float]  # the model's own, before penalties and temperature
    # "non_finite" if the logits after its last token overflowed
    finish_reason: FinishReason | Literal["tool_calls"]
    reasoning_content: str = ""  # of a chat
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    index: int = field(default=0, compare=False)  # among the prompt's n


@dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[TokenScore] = field(default_factory=list)  # from the second token on
    num_cached_tokens: int = field(default=0, compare=False)
    weight_version: int = field(default=0, compare=False)  # the number of updates before it


def completion_output(
    index: int, output: OutputProcessor, parser: ToolParser | None
) -> CompletionOutput:
    assert output.finish_reason is not None
    text, calls = output.take_text(), list[ToolCall]()
    if parser:
        text, deltas = parser.feed(text, True)
        for delta in deltas:
            call = ToolCall(delta.name, "") if delta.name else calls.pop()
            calls.append(ToolCall(call.name, call.arguments + delta.arguments))
    has_called = parser and output.finish_reason == "stop" and parser.complete_calls
    return CompletionOutput(
        text,
        output.token_ids,
        output.logprobs,
        "tool_calls" if has_called else output.finish_reason,
        output.take_reasoning(),
        output.tops,
        calls,
        index,
    )


def request_output(
    prompt: Sequence[int], first: OutputProcessor, choices: list[CompletionOutput], version: int
) -> RequestOutput:
    cached_tokens, scores = first.prompt
    return RequestOutput(list(prompt), choices, list(scores), cached_tokens, version)
