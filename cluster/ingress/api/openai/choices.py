"""One choice of a response: turns a generation's deltas into OpenAI's objects."""

import secrets
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat

from tandem.cluster.ingress.api.json_encoding import Json
from tandem.cluster.ingress.api.openai.logprobs import ScoredToken, TokenFormatter
from tandem.cluster.ingress.api.openai.protocol import ChatBody, CompletionBody
from tandem.cluster.ingress.generation import BATCH_TOKENS, Delta, Generation
from tandem.text.tool_calls.parser import CallDelta, ToolParser


class Choice(ABC):
    """`render` takes the deltas in order. Where a response is not streamed, `append_part` makes
    the whole choice of the parts."""

    def __init__(self, index: int, generation: Generation, formatter: TokenFormatter) -> None:
        self.index = index
        self.generation = generation
        self._formatter = formatter

    @property
    def completion_tokens(self) -> int:
        return len(self.generation.output.ids)

    @property
    def echoes(self) -> bool:
        return False

    def render_prompt(self) -> Iterator[Json]:
        """If it `echoes`, the parts that come before the first delta's."""
        return iter(())

    @abstractmethod
    def render(self, delta: Delta) -> Json: ...

    def _is_first(self, delta: Delta) -> bool:
        return len(delta.token_ids) == len(self.generation.output.ids)


@dataclass(frozen=True)
class Echo:
    """A prompt as its choices repeat it."""

    text: str
    scorer: Generation  # the choice that gets the prompt's logprobs
    offsets: Sequence[int]  # of its tokens in the text, if logprobs are wanted

    @classmethod
    def of(cls, text: str, scorer: Generation, formatter: TokenFormatter) -> "Echo":
        if scorer.request.params.prompt_logprobs is None:
            return cls(text, scorer, ())
        # From the end, since the tokenizer may have put a token or a space before the text.
        *starts, end = formatter.offsets(scorer.request.tokens, 0, frozenset())
        return cls(text, scorer, array("i", (max(at + len(text) - end, 0) for at in starts)))


class CompletionChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        formatter: TokenFormatter,
        body: CompletionBody,
        echo: Echo | None,
    ) -> None:
        super().__init__(index, generation, formatter)
        self._body = body
        self._echo = echo
        self._offset = len(echo.text) if echo else 0

    @property
    def completion_tokens(self) -> int:
        return 0 if self._body.only_echoes else super().completion_tokens

    @property
    def echoes(self) -> bool:
        return self._echo is not None

    def render_prompt(self) -> Iterator[Json]:
        echo = self._echo
        assert echo
        yield {"index": self.index, "text": echo.text}
        prompt, scores = self.generation.request.tokens, echo.scorer.output.prompt.scores
        for start in range(0, len(echo.offsets), BATCH_TOKENS):
            offsets = list(echo.offsets[start : start + BATCH_TOKENS])
            entries = [
                ScoredToken(prompt[at], *scores[at - 1]) if at else ScoredToken(prompt[0], None, ())
                for at in range(start, start + len(offsets))
            ]
            yield {"logprobs": self._formatter.completion_logprobs(entries, offsets)}

    def render(self, delta: Delta) -> Json:
        body = self._body
        if body.only_echoes:
            delta = Delta("", "", [], [], [], "length")
        choice = {
            "index": self.index,
            "text": delta.text,
            "logprobs": None if body.logprobs is None else self._logprobs(delta),
            "finish_reason": delta.finish_reason,
        }
        return choice | {"token_ids": delta.token_ids} if body.return_token_ids else choice

    def _logprobs(self, delta: Delta) -> Json:
        hidden = self.generation.output.hidden
        *starts, self._offset = self._formatter.offsets(delta.token_ids, self._offset, hidden)
        return self._formatter.completion_logprobs(_scored_tokens(delta), starts)


class ChatChoice(Choice):
    def __init__(
        self,
        index: int,
        generation: Generation,
        formatter: TokenFormatter,
        body: ChatBody,
        parser: ToolParser | None,
    ) -> None:
        super().__init__(index, generation, formatter)
        self._body = body
        self._parser = parser
        self._held_calls: list[CallDelta] = []

    def render(self, delta: Delta) -> Json:
        body, parser = self._body, self._parser
        reason: str | None = delta.finish_reason
        content, calls = parser.feed(delta.text, bool(reason)) if parser else (delta.text, [])
        if not body.stream:
            self._held_calls += calls
            calls = _whole_calls(self._held_calls) if reason else []
        if reason == "stop" and parser and parser.complete_calls:
            reason = "tool_calls"
        message: Json = {"role": "assistant"} if self._is_first(delta) else {}
        message["content"] = content or (None if calls else "")
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if calls:
            message["tool_calls"] = [_format_tool_call(call, body.stream) for call in calls]
        choice = {
            "index": self.index,
            "delta" if body.stream else "message": message,
            "logprobs": self._formatter.chat_logprobs(_scored_tokens(delta))
            if body.logprobs
            else None,
            "finish_reason": reason,
        }
        return choice | {"token_ids": delta.token_ids} if body.return_token_ids else choice


def _scored_tokens(delta: Delta) -> list[ScoredToken]:
    return list(map(ScoredToken, delta.token_ids, delta.logprobs, delta.tops or repeat(())))


def _whole_calls(deltas: list[CallDelta]) -> list[CallDelta]:
    calls = (list(group) for _, group in groupby(deltas, lambda delta: delta.index))
    return [
        CallDelta(call[0].index, call[0].name, "".join(delta.arguments for delta in call))
        for call in calls
    ]


def _format_tool_call(call: CallDelta, is_streamed: bool) -> Json:
    index_field = {"index": call.index} if is_streamed else {}
    if call.name is None:
        return index_field | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return index_field | {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": function,
    }
