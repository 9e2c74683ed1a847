"""Turns one request's tokens into reasoning and text, and matches stop strings."""

from array import array

from tandem.core.output_tokens import PromptReport, Tokens, TopLogprobs, unpack_top
from tandem.core.request import FinishReason, Request
from tandem.text.reasoning.tags import Kind, Reader, ReasoningFormat, TagReader
from tandem.text.stop_strings import StopMatcher, StopStrings
from tandem.text.tokenization.detokenizer import Detokenizer
from tandem.text.tokenization.tokenizer import Tokenizer


class OutputProcessor:
    """Works token by token, so the result is the same however the tokens were grouped."""

    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer | None,
        markers: frozenset[int] | None = None,
        stops: StopStrings | None = None,  # the request's, if they have been compiled already
        reasoning: ReasoningFormat | None = None,  # by default, just the request's two tags
    ) -> None:
        """`markers` is None for a completion.

        For a chat it has the special tokens, if any, that the tool parser must see. Only a chat's
        reasoning is separated from its text.
        """
        self.ids = array("i")  # unlike a list, it takes the garbage collector no time
        self.logprobs: list[float] = []  # these two since the last `take_logprobs`
        self.tops: list[TopLogprobs] = []
        self.prompt = PromptReport()
        self.reasoning_tokens = 0
        self.finish_reason: FinishReason | None = None
        skipped = tokenizer.special_ids if tokenizer and request.params.skip_special_tokens else ()
        self.hidden = frozenset(skipped) - markers if markers else frozenset(skipped)
        self._request = request
        self._tokenizer = tokenizer
        self._is_chat = markers is not None
        self._reader: Reader = TagReader(request.reasoning, None)
        if reasoning and (self._is_chat or request.reasoning):
            self._reader = reasoning.reader(request)
        self._last_kind: Kind = "mark"
        self._has_answer = False
        self._follows_reasoning = False  # reasoning has ended, and the answer has no text yet
        self._detokenizer = self._new_detokenizer()
        self._reasoning_pieces: list[str] = []
        self._text_pieces: list[str] = []
        self._stop_matcher = None
        if (params := request.params).stop:
            stops = stops or StopStrings(params.stop)
            self._stop_matcher = StopMatcher(stops, params.include_stop_str_in_output)

    @property
    def token_ids(self) -> list[int]:
        return self.ids.tolist()

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the text."""
        return self._stop_matcher.match if self._stop_matcher else None

    def extend(self, tokens: Tokens) -> None:
        self.prompt = tokens.prompt or self.prompt
        for index, (token, logprob) in enumerate(zip(tokens.ids, tokens.logprobs, strict=True), 1):
            if self.finish_reason is None:
                self.ids.append(token)
                self.logprobs.append(logprob)
                if tokens.tops:
                    self.tops.append(unpack_top(tokens.tops[index - 1]))
                self.finish_reason = tokens.finish_reason if index == len(tokens.ids) else None
                if self._detokenizer:
                    self._add_token(self._detokenizer, token)

    def take_text(self) -> str:
        """The text that has become final since the last call."""
        return "".join(self.take_text_pieces())

    def take_text_pieces(self) -> list[str]:
        """The same, with one piece for each token from the answer's first on."""
        pieces, self._text_pieces = self._text_pieces, []
        return pieces

    def take_reasoning(self) -> str:
        pieces, self._reasoning_pieces = self._reasoning_pieces, []
        return "".join(pieces)

    def take_logprobs(self) -> tuple[list[float], list[TopLogprobs]]:
        taken, self.logprobs, self.tops = (self.logprobs, self.tops), [], []
        return taken

    def _new_detokenizer(self) -> Detokenizer | None:
        tokenizer = self._tokenizer
        return Detokenizer(tokenizer, self._request.tokens, self.hidden) if tokenizer else None

    def _add_token(self, detokenizer: Detokenizer, token: int) -> None:
        kind, before = self._reader.read(token)
        before += self._reader.held_text() if self.finish_reason else ""
        self.reasoning_tokens += kind == "reasoning"
        if not self._is_chat:
            kind, before = "answer", ""
        is_kept = self._request.params.include_stop_str_in_output and kind == "answer"
        is_kept &= token in self._request.params.stop_token_ids
        text = ""
        if kind != "mark" and (is_kept or token not in self._request.end_tokens):
            text = detokenizer.add(token)
        owner = self._last_kind if kind == "mark" else kind
        if self.finish_reason or (kind == "mark" and owner != "mark"):
            # Half a character must not spill from the reasoning into the answer.
            text += detokenizer.flush()
            self._detokenizer = self._new_detokenizer()
        if kind == "reasoning":
            text, before = before + text, ""
        if owner == "reasoning":
            self._reasoning_pieces.append(text)
            text = ""
        if kind == "mark" and not self._has_answer:
            self._follows_reasoning = self._request.grammar is None
        self._last_kind = kind
        self._has_answer |= kind == "answer" or bool(before)
        if self._has_answer:
            self._add_answer_text(before + text)

    def _add_answer_text(self, text: str) -> None:
        params = self._request.params
        if self._follows_reasoning:
            text = text.lstrip("\n")
            self._follows_reasoning = not text

        if self._stop_matcher and len(self.ids) > params.min_tokens:
            text, has_stopped = self._stop_matcher.feed(text, self.finish_reason is not None)
            if has_stopped:
                self.finish_reason = "stop"
        self._text_pieces.append(text)
