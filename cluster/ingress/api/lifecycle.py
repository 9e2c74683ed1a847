"""What becomes of a new request during an update or a shutdown: it waits, is forwarded to the
new version, or is refused."""

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tandem.cluster.common.errors import Overloaded, ShuttingDown
from tandem.cluster.ingress.api.body_reader import BodyReader, replay_body
from tandem.cluster.ingress.api.error_responses import error_response
from tandem.cluster.ingress.api.forwarding import forward
from tandem.cluster.ingress.request_gate import RequestGate
from tandem.core.config import ServeConfig

# They wait for the controller's other orders, so a sleep must not wait for them.
_ORDERS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


class LifecycleMiddleware:
    """A request that waits has not been parsed, so it may be for the new version's model."""

    def __init__(self, app: ASGIApp, config: ServeConfig, gate: RequestGate) -> None:
        self._app = app
        self._config = config
        self._gate = gate
        self._reader = BodyReader(config.max_body_memory << 20, takes_any_body=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        gate = self._gate
        generates = scope.get("method") == "POST" and scope["path"].startswith("/v1/")
        generates = generates and scope["path"] not in _ORDERS
        if scope["type"] != "http" or not (generates or gate.phase == "replaced"):
            await self._app(scope, receive, send)
            return
        gate.responses += 1
        try:
            await self._respond(Request(scope, receive), send)
        finally:
            gate.responses -= 1

    async def _respond(self, request: Request, send: Send) -> None:
        gate, scope, receive, body = self._gate, request.scope, request.receive, None
        try:
            if gate.phase in ("paused", "replaced"):
                body = await self._read_and_wait(request)
        except (HTTPException, Overloaded, ClientDisconnect) as error:
            await error_response(scope, error)(scope, receive, send)
            return
        if gate.phase in ("shutting_down", "stopped"):
            refusal = ShuttingDown("the server is shutting down")
            await error_response(scope, refusal)(scope, receive, send)
        elif gate.phase == "replaced":
            await forward(self._config, request, body or b"", send)
        else:
            await self._admit(scope, receive if body is None else replay_body(body, receive), send)

    async def _read_and_wait(self, request: Request) -> bytes:
        """Serve would take a waiting request's body all the same, and outside any budget."""
        gate, limit = self._gate, self._config.max_num_queued_reqs
        async with self._reader.reading(request) as body:
            if gate.phase == "paused" and gate.held >= limit:
                raise Overloaded(
                    f"the {limit:,} requests of --max-num-queued-reqs are waiting for an update; "
                    "try again later"
                )
            gate.held += 1
            try:
                await gate.wait_while("paused")
            finally:
                gate.held -= 1
            return body

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Until its response begins, the dispatcher may not know of the request."""
        gate, is_unanswered = self._gate, True

        async def send_and_count(message: Message) -> None:
            nonlocal is_unanswered
            gate.unanswered -= is_unanswered
            is_unanswered = False
            await send(message)

        gate.unanswered += 1
        try:
            await self._app(scope, receive, send_and_count)
        finally:
            gate.unanswered -= is_unanswered
