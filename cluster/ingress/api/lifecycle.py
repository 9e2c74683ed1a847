"""What becomes of a new request during an update or a shutdown: it waits, is forwarded to the
new version, or is refused."""

from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.cluster.common.errors import Overloaded, ServingError, ShuttingDown
from tandem.cluster.ingress.api.forwarding import forward
from tandem.cluster.ingress.api.openai.errors import serving_error_response
from tandem.cluster.ingress.request_gate import RequestGate
from tandem.core.config import ServeConfig


@dataclass(frozen=True)
class LifecycleMiddleware:
    """A request that waits has not been read, so the version that serves it also parses it."""

    app: ASGIApp
    config: ServeConfig
    gate: RequestGate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gate = self.gate
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        generates = scope["method"] == "POST" and scope["path"].startswith("/v1/")
        refusal = await self._wait_for_admission() if generates else None
        gate.responses += generates
        try:
            if refusal:
                await serving_error_response(refusal)(scope, receive, send)
            elif gate.phase == "replaced":
                await forward(self.config, scope, receive, send)
            elif generates:
                await self._admit(scope, receive, send)
            else:
                await self.app(scope, receive, send)
        finally:
            gate.responses -= generates

    async def _wait_for_admission(self) -> ServingError | None:
        gate, limit = self.gate, self.config.max_num_queued_reqs
        if gate.phase == "paused" and gate.held >= limit:
            return Overloaded(
                f"the {limit:,} requests of --max-num-queued-reqs are waiting for an update; "
                "try again later"
            )
        gate.held += 1
        try:
            await gate.wait_while("paused")
        finally:
            gate.held -= 1
        if gate.phase in ("shutting_down", "stopped"):
            return ShuttingDown("the server is shutting down")
        return None

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Until its response begins, the dispatcher may not know of the request."""
        gate, is_unanswered = self.gate, True

        async def send_and_count(message: Message) -> None:
            nonlocal is_unanswered
            gate.unanswered -= is_unanswered
            is_unanswered = False
            await send(message)

        gate.unanswered += 1
        try:
            await self.app(scope, receive, send_and_count)
        finally:
            gate.unanswered -= is_unanswered
