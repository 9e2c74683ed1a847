"""Which actors a request goes to."""

from collections.abc import Iterable
from dataclasses import dataclass

from tandem.core.messages import ActorReport, Endpoint, RoleName


class Unavailable(Exception):
    """No actor can take the request now."""


@dataclass
class Load:
    """An actor as one ingress sees it."""

    role: RoleName
    endpoint: Endpoint
    report: ActorReport
    queued_tokens: int = 0  # of our prompts there that have no first token yet

    @property
    def free_tokens(self) -> int:
        """A report trails a burst of requests, so our own count of them is taken off too."""
        blocks = self.report.blocks
        return (
            blocks.total - blocks.used
        ) * self.endpoint.fingerprint.block_size - self.queued_tokens


def route(loads: Iterable[Load], prompt: int, max_length: int) -> tuple[Load, Load | None]:
    """The decode actor with the most room, and the prefill actor with the least to do, if any."""
    decodes, prefills = [], []
    for load in loads:
        if load.role == "decode" and load.endpoint.pool_tokens >= max_length:
            decodes.append(load)
        elif load.role == "prefill" and load.endpoint.pool_tokens > prompt:
            prefills.append(load)
    if not decodes:
        raise Unavailable("no decode actor is available")
    return (
        max(decodes, key=lambda load: load.free_tokens),
        min(prefills, key=lambda load: load.queued_tokens, default=None),
    )
