"""Incremental detokenization: turns tokens into text one at a time."""

from collections.abc import Sequence

from tandem.text.tokenization.tokenizer import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"  # what the first bytes of a character decode to
_CONTEXT_TOKENS = 8
_MAX_WINDOW = 256  # bounds the work per token when a model emits nothing but broken bytes


class Detokenizer:
    """A token's text depends on its neighbours: a character can span tokens, and a leading space
    is dropped at the start of a text. So each token is decoded together with the ones before it,
    back to the last point where the text was whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], hidden: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        context = self._prompt_context(prompt)
        self._start_after(context, tokenizer.decode(context))

    def add(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._hidden:
            return ""
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        complete = text.rstrip(_REPLACEMENT_CHARACTER) if len(self._window) < _MAX_WINDOW else text
        new = complete[self._emitted_length :]
        self._emitted_length += len(new)
        if complete == text:
            context = self._window[self._context_size :]
            if (alone := self._tokenizer.decode(context)) or len(context) >= _MAX_WINDOW:
                self._start_after(context, alone)
        return new

    def flush(self) -> str:
        """What was held back for a character that will not be completed now."""
        return self._tokenizer.decode(self._window)[self._emitted_length :]

    def _start_after(self, context: list[int], text: str) -> None:
        self._window = context
        self._context_size = len(context)
        self._emitted_length = len(text)

    def _prompt_context(self, prompt: Sequence[int]) -> list[int]:
        """The shortest suffix of the prompt that decodes to whole characters."""
        tail = [t for t in prompt[-_CONTEXT_TOKENS:] if t not in self._tokenizer.special_ids]
        for start in reversed(range(len(tail))):
            text = self._tokenizer.decode(tail[start:])
            if text and _REPLACEMENT_CHARACTER not in text:
                return tail[start:]
        return []
