"""Runs a batch of requests to their ends on an engine in this process."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tandem.core.errors import TandemError
from tandem.core.interrupts import deferred_interrupt
from tandem.core.messages import Abort, StepMessage, Submit
from tandem.core.output_tokens import Tokens
from tandem.core.request import Request
from tandem.decode_actor.role import DecodeRole
from tandem.engine.engine import Engine
from tandem.kvtransfer.kv_sender import KVSender
from tandem.kvtransfer.messages import TransferMessage
from tandem.kvtransfer.transports.base import Transfers
from tandem.llm.garbage_collection import fewer_collections
from tandem.text.output_processor import OutputProcessor

logger = logging.getLogger(__name__)


class _Inbox:
    """Takes the place of an ingress: it keeps the tokens that the decode role sends."""

    def __init__(self) -> None:
        self.tokens: deque[Tokens] = deque()

    def to_ingress(self, ingress: str, message: StepMessage) -> None:
        self.tokens.extend(message.tokens)

    def to_actor(self, actor: str, message: TransferMessage) -> None:
        raise AssertionError("a local engine has no peers")


class LocalEngine:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.inbox = _Inbox()
        transfers = Transfers((), lambda job: job())
        kv_sender = KVSender(engine, self.inbox, transfers, time.monotonic)
        self.role = DecodeRole("local", engine, self.inbox, transfers, kv_sender)
        self._broken = False  # a step cut short leaves the host and the device out of sync

    def run(
        self,
        prompts: Sequence[Sequence[Request]],  # each one's choices
        outputs: Mapping[str, OutputProcessor],  # by request
        on_finished: Callable[[OutputProcessor], object],
    ) -> None:
        """A prompt's other choices start after its first token, and so find it in the cache."""
        self._require_whole()
        unfinished, later = dict(outputs), {first.id: rest for first, *rest in prompts if rest}
        failures: list[Exception] = []  # of `on_finished`, which may be the caller's code
        with deferred_interrupt() as interrupted, fewer_collections():
            self._broken = True
            for first, *_ in prompts:
                self.role.handle(Submit(first))
            while self.role.step():
                while self.inbox.tokens:
                    tokens = self.inbox.tokens.popleft()
                    for request in later.pop(tokens.request_id, ()):
                        self.role.handle(Submit(request))
                    if (output := unfinished.get(tokens.request_id)) and _extend(output, tokens):
                        self.role.handle(Abort(tokens.request_id))
                        try:
                            on_finished(unfinished.pop(tokens.request_id))
                        except Exception as error:
                            failures.append(error)
                while (interrupted or failures) and unfinished:
                    later.clear()
                    self.role.handle(Abort(unfinished.popitem()[0]))
                if not (unfinished or self.engine.scheduler.admitted):
                    break  # saves to the host tier go on meanwhile
            self._broken = False
        if failures:
            raise failures[0]

    def finish_copies(self) -> None:
        self._require_whole()
        while self.role.step():
            pass

    def _require_whole(self) -> None:
        if self._broken:
            raise TandemError("an earlier call failed inside a step; make a new LLM")


def _extend(output: OutputProcessor, tokens: Tokens) -> bool:
    """Returns whether it has ended, perhaps at a stop string, which the engine does not see."""
    if tokens.finish_reason != "non_finite":
        output.extend(tokens)
        return bool(output.finish_reason)
    ids, logprobs, tops = tokens.ids[:-1], tokens.logprobs[:-1], tokens.tops[:-1]
    output.extend(replace(tokens, ids=ids, logprobs=logprobs, tops=tops, finish_reason=None))
    if output.finish_reason is None:  # a stop string may have come before the placeholder
        output.finish_reason = "non_finite"
        logger.warning(
            "a request ends after %d tokens, since the model's logits were not finite; its "
            "activations may have overflowed",
            len(output.token_ids),
        )
    return True
