"""Where a chat's images and videos stand among its tokens."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from tandem.core.errors import RequestError
from tandem.core.pictures import Picture
from tandem.media.attachment import Layout
from tandem.text.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPrompt:
    """Its length is known, and none of its pixels has been decoded yet."""

    tokens: list[int]
    layouts: Sequence[Layout] = ()
    starts: Sequence[int] = ()  # of each run of each layout

    def pictures(self) -> Iterator[Picture]:
        starts = iter(self.starts)
        for layout in self.layouts:
            pictures = iter(layout.render())
            for length in layout.runs:
                place = next(starts)
                end = place + length
                while place < end:
                    picture = replace(next(pictures), start=place)
                    place = picture.end
                    yield picture
                assert place == end, "the pictures do not fill their layout"


class Placeholders:
    """A model's placeholder tokens. One that a user has typed is spelled out as plain text."""

    def __init__(self, tokenizer: Tokenizer, names: Collection[str]) -> None:
        ids = {name: tokenizer.token_id(name) for name in names}
        self._missing = [name for name, token in ids.items() if token is None]
        self._pattern = re.compile("|".join(map(re.escape, names)))
        self._spelled = {
            token: tokenizer.encode_inner(name[0]) + tokenizer.encode_inner(name[1:])
            for name, token in ids.items()
            if token is not None
        }

    def fill(
        self, texts: Sequence[str], layouts: Sequence[Layout], encode: Callable[[str], list[int]]
    ) -> ChatPrompt:
        """A layout stands between each two texts. All is tokenized as one, as in transformers."""
        if self._missing and not layouts:
            return ChatPrompt(encode(texts[0]))
        if self._missing:
            raise RequestError(
                "messages", f"images need the token {self._missing[0]}, which the tokenizer lacks"
            )
        whole, lengths = texts[0], self._typed(texts[0])
        for layout, text in zip(layouts, texts[1:], strict=True):
            whole += layout.text + text
            lengths += [*layout.runs, *self._typed(text)]
        short = encode(whole)
        if sum(token in self._spelled for token in short) != len(lengths):
            raise RequestError("messages", "messages have text that reads as an image's token")
        tokens: list[int] = []
        starts, end, runs = [], 0, iter(lengths)
        for token in short:
            if token not in self._spelled:
                tokens.append(token)
            elif length := next(runs):
                _require_room(len(tokens) - end)
                starts.append(len(tokens))
                tokens += [token] * length
                end = len(tokens)
            else:
                tokens += self._spelled[token]
        if starts:
            _require_room(len(tokens) - end)
        return ChatPrompt(tokens, layouts, starts)

    def _typed(self, text: str) -> list[int]:
        return [0] * len(self._pattern.findall(text))


def too_long(layouts: Sequence[Layout], most: int) -> RequestError:
    return RequestError(
        "messages",
        f"messages have {sum(layout.tokens for layout in layouts):,} tokens of images and video "
        f"beside their text, but a request may have {most:,}, output included; send less, lower "
        "the budgets in mm_processor_kwargs, or raise --max-model-len",
    )


def _require_room(tokens_between: int) -> None:
    if not tokens_between:
        raise RequestError(
            "messages",
            "the model's chat template must write a token before and after each image and video",
        )
