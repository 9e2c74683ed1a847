"""One request's output as the ingress collects it, across the actors that work on it."""

import asyncio
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import replace

from tandem.cluster.common.errors import GrammarFailed
from tandem.core.output_tokens import PackedTop, PromptReport, Tokens
from tandem.core.request import FinishReason, Request
from tandem.text.output_processor import OutputProcessor

# At most so many are detokenized, parsed or encoded at a time, which takes a few milliseconds.
BATCH_TOKENS = 64


class Generation:
    """Keeps every token received, so that the request can go on anywhere."""

    def __init__(
        self,
        request: Request,
        output: OutputProcessor | None,
        prefix_hashes: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.request = request
        self.prefix_hashes = prefix_hashes  # of the prompt, for the router
        self.output = output or OutputProcessor(request, None)
        self.arrived = time.monotonic()
        self.first_token: float | None = None  # when it came
        self.last_token: float | None = None
        self.gaps = self.long_gaps = 0  # between its steps, and those over the limit
        self.on_update: Callable[[], None] | None = None  # called when `advance` need not wait
        self._received = array("i")
        # The next three are the backlog: what `advance` has yet to put into the output.
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._tops: list[PackedTop] = []
        self._prompt: PromptReport | None = None
        self._taken = 0
        self.finish_reason: FinishReason | None = None  # as an actor reported it
        self.error: Exception | None = None
        self._has_update = asyncio.Event()

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self._received)

    @property
    def can_advance(self) -> bool:
        return bool(self._ids or self.error)

    @property
    def untaken(self) -> int:
        """The number of tokens that `take_ids` would give."""
        return len(self.output.ids) - self._taken

    def next_attempt(self, attempt_id: str, ingress: str) -> Request:
        # With no output yet this is the prompt's own tuple, pickled once for all its choices.
        tokens = self.request.tokens + tuple(self._received)
        return replace(self.request, id=attempt_id, tokens=tokens, ingress=ingress)

    def receive(self, tokens: Tokens) -> int | None:
        """Returns how many tokens were new, or None if the sender contradicts earlier ones.

        A first token comes from both actors. They can differ on a GPU, when a failed hand-off makes
        the decode actor compute it again.
        """
        known = self._received[tokens.index : tokens.index + len(tokens.ids)].tolist()
        if tokens.index > len(self._received) or known != tokens.ids[: len(known)]:
            return None
        new = tokens.ids[len(known) :]
        self._received.extend(new)
        self._ids += new
        self._logprobs += tokens.logprobs[len(known) :]
        self._tops += tokens.tops[len(known) :]
        self._prompt = self._prompt or tokens.prompt
        self.finish_reason = tokens.finish_reason
        if new:
            self._notify()
        return len(new)

    def fail(self, error: Exception) -> None:
        self.error = error
        self._notify()

    async def advance(self) -> None:
        """Waits for tokens, and puts the first BATCH_TOKENS of those that came into the output."""
        while not self._ids:
            if self.error:
                raise self.error
            self._has_update.clear()
            await self._has_update.wait()
        ids, logprobs, tops, reason = self._ids, self._logprobs, self._tops, self.finish_reason
        if len(ids) <= BATCH_TOKENS:
            self._ids, self._logprobs, self._tops = [], [], []
        else:
            batch, reason = slice(BATCH_TOKENS), None
            ids, logprobs, tops = ids[batch], logprobs[batch], tops[batch]
            del self._ids[batch], self._logprobs[batch], self._tops[batch]
        new = (ids, logprobs, reason, tops)
        self.output.extend(Tokens(self.request.id, len(self.output.ids), *new, self._prompt))
        if self.output.finish_reason == "error":
            raise GrammarFailed(
                "the grammar became too complex to follow; simplify the schema or the pattern"
            )

    def take_ids(self) -> list[int]:
        """The tokens that the output has gained since the last call."""
        ids, self._taken = self.output.ids[self._taken :].tolist(), len(self.output.ids)
        return ids

    def _notify(self) -> None:
        self._has_update.set()
        if self.on_update:
            self.on_update()
