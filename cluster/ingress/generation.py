"""One request's output as the ingress collects it, across the actors that work on it."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tandem.cluster.common.errors import GrammarFailed
from tandem.core.output_tokens import PromptReport, Tokens, TopLogprobs
from tandem.core.request import FinishReason, Request
from tandem.text.output_processor import OutputProcessor


@dataclass(frozen=True)
class Delta:
    reasoning: str
    text: str
    token_ids: list[int]
    logprobs: list[float]
    tops: list[TopLogprobs]
    finish_reason: FinishReason | None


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
        self._ids: list[int] = []
        self._logprobs: list[float] = []
        self._tops: list[TopLogprobs] = []
        self._prompt: PromptReport | None = None
        self._taken = 0
        self.finish_reason: FinishReason | None = None  # as an actor reported it
        self.error: Exception | None = None
        self._has_update = asyncio.Event()

    @property
    def length(self) -> int:
        return len(self.request.tokens) + len(self._ids)

    def next_attempt(self, attempt_id: str, ingress: str) -> Request:
        tokens = (*self.request.tokens, *self._ids)
        return replace(self.request, id=attempt_id, tokens=tokens, ingress=ingress)

    def receive(self, tokens: Tokens) -> int | None:
        """Returns how many tokens were new, or None if the sender contradicts earlier ones.

        A first token comes from both actors. They can differ on a GPU, when a failed hand-off makes
        the decode actor compute it again.
        """
        known = self._ids[tokens.index : tokens.index + len(tokens.ids)]
        if tokens.index > len(self._ids) or known != tokens.ids[: len(known)]:
            return None
        self._ids += tokens.ids[len(known) :]
        self._logprobs += tokens.logprobs[len(known) :]
        self._tops += tokens.tops[len(known) :]
        self._prompt = self._prompt or tokens.prompt
        self.finish_reason = tokens.finish_reason
        if len(known) < len(tokens.ids):
            self._has_update.set()
        return len(tokens.ids) - len(known)

    def fail(self, error: Exception) -> None:
        self.error = error
        self._has_update.set()

    async def advance(self) -> None:
        """Waits for tokens, and puts all that have come into the output."""
        given = len(self.output.token_ids)
        while given == len(self._ids):
            if self.error:
                raise self.error
            self._has_update.clear()
            await self._has_update.wait()
        new = (self._ids[given:], self._logprobs[given:], self.finish_reason, self._tops[given:])
        self.output.extend(Tokens(self.request.id, given, *new, self._prompt))
        if self.output.finish_reason == "error":
            raise GrammarFailed(
                "the grammar became too complex to follow; simplify the schema or the pattern"
            )

    def take(self) -> Delta:
        """What the output has gained since the last call: a reader that lags gets larger deltas."""
        output, new = self.output, slice(self._taken, None)
        self._taken = len(output.token_ids)
        return Delta(
            output.take_reasoning(),
            output.take_text(),
            output.token_ids[new],
            output.logprobs[new],
            output.tops[new],
            output.finish_reason,
        )
