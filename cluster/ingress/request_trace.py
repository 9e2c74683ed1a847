"""The spans of one choice of a request. All times are those of the ingress's monotonic clock.

It is in one phase at a time: wait, prefill, decode, preemption, replay, or a migration that copies
no blocks. A transfer of blocks has a span beside those.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Literal, assert_never

from opentelemetry.trace import Span, StatusCode, Tracer, set_span_in_context

from tandem.cluster.ingress.generation import Generation
from tandem.core.messages import Submit
from tandem.core.request_events import Preempted, RequestEvent, Reserved, Scheduled, Transferred

Attributes = dict[str, str | int | float]
PhaseName = Literal["wait", "prefill", "decode", "preemption", "replay", "migration"]

_ACTOR, _SOURCE = "tandem.actor", "tandem.source_actor"

# A request's choices start and end together. Thousands of spans at once would hold up the event
# loop, and push other requests' spans out of the exporter's queue.
MAX_TRACED_CHOICES = 128


@dataclass
class HttpTrace:
    """An HTTP request that is being traced."""

    tracer: Tracer
    span: Span
    model_name: str
    epoch: int  # the Unix time, in nanoseconds, at which the monotonic clock showed 0
    choices: int = 0  # that have started

    def trace_choice(self, generation: Generation) -> "RequestTrace | None":
        self.choices += 1
        return RequestTrace(self, generation) if self.choices <= MAX_TRACED_CHOICES else None

    def nanoseconds(self, at: float) -> int:
        return self.epoch + round(at * 1e9)

    def start_span(self, name: str, parent: Span, at: float, attributes: Attributes) -> Span:
        context, start = set_span_in_context(parent), self.nanoseconds(at)
        return self.tracer.start_span(name, context, attributes=attributes, start_time=start)


HTTP_TRACE: ContextVar[HttpTrace | None] = ContextVar("HTTP_TRACE", default=None)


@dataclass
class _Phase:
    name: PhaseName
    began: float
    attributes: Attributes = field(default_factory=dict)
    tokens: int = 0


class RequestTrace:
    def __init__(self, http: HttpTrace, generation: Generation) -> None:
        self._http = http
        self._generation = generation
        request = generation.request
        attributes: Attributes = {
            "gen_ai.request.id": request.name,
            "gen_ai.request.max_tokens": request.max_length - request.prompt_length,
            "gen_ai.request.temperature": request.params.temperature,
            "gen_ai.request.top_p": request.params.top_p,
            "gen_ai.response.model": http.model_name,
            "gen_ai.usage.prompt_tokens": request.prompt_length,
        }
        self._span = http.start_span("llm_request", http.span, generation.arrived, attributes)
        self._phase: _Phase | None = _Phase("wait", generation.arrived)  # until the last token
        self._decode_actor: str | None = None  # None from a replay until the next attempt
        self._prefill_actor: str | None = None  # until the prompt is scheduled

    def on_submit(self, decode_actor: str, submit: Submit, at: float) -> None:
        self._add_event("submitted", at, {_ACTOR: decode_actor})
        if submit.continues:  # it runs on where it is, unless the transfer succeeds
            return
        if self._decode_actor:
            self._begin("migration", at, {_SOURCE: self._decode_actor})
        if self._phase:
            self._phase.attributes[_ACTOR] = decode_actor
        self._decode_actor = decode_actor
        self._prefill_actor = submit.source.id if submit.source else None

    def on_event(self, actor: str, event: RequestEvent, at: float) -> None:
        match event:
            case Reserved():
                self._add_event("reserved", at, {_ACTOR: actor})
            case Scheduled(on_prefill_actor=True):
                if self._prefill_actor:  # it is reported twice
                    self._begin_prefill(self._prefill_actor, at)
            case Scheduled():
                self._decode_actor = actor
                self._begin_prefill(actor, at)
            case Preempted():
                self._begin("preemption", at, {_ACTOR: actor})
            case Transferred():
                self._on_transferred(actor, event, at)
            case _:
                assert_never(event)

    def on_tokens(self, count: int, at: float) -> None:
        if not (phase := self._phase):
            return
        phase.tokens += count
        if self._generation.finish_reason:
            self._end_phase(at)
        elif phase.name not in ("decode", "preemption"):  # a step in flight outlasts a preemption
            self._begin("decode", at, {_ACTOR: self._decode_actor or ""})

    def on_replay(self, at: float) -> None:
        """It takes seconds to give a silent actor up, and those belong to the replay."""
        if self._phase and self._phase.name == "decode":
            at = self._generation.last_token or at
        self._begin("replay", at, {_SOURCE: self._decode_actor or ""})
        self._decode_actor = self._prefill_actor = None

    def on_finish(self, reason: str, latencies: dict[str, float], at: float) -> None:
        generation, span = self._generation, self._span
        self._end_phase(at)
        span.set_attributes({f"gen_ai.latency.{name}": s for name, s in latencies.items()})
        span.set_attribute("gen_ai.usage.completion_tokens", len(generation.output.token_ids))
        span.set_attribute("gen_ai.response.finish_reasons", [reason])
        span.set_attribute("tandem.cached_tokens", generation.output.prompt.cached_tokens)
        if reason == "error":
            error = generation.error  # None if the engine could not follow a grammar
            span.set_attribute("error.type", type(error).__name__ if error else "GrammarFailed")
            span.set_status(StatusCode.ERROR, str(error) if error else None)
        span.end(self._http.nanoseconds(at))

    def _on_transferred(self, actor: str, event: Transferred, at: float) -> None:
        attributes: Attributes = {_ACTOR: actor, _SOURCE: event.source}
        attributes["tandem.kv_bytes"] = event.size
        if event.transport:
            attributes["tandem.transport"] = event.transport
        name = "migration" if event.is_migration else "hand-off"
        began = max(at - event.seconds, self._generation.arrived)
        span = self._http.start_span(name, self._span, began, attributes)
        if event.error:
            span.set_status(StatusCode.ERROR, event.error)
        span.end(self._http.nanoseconds(max(at, began)))

        phase = self._phase.name if self._phase else None
        if event.is_migration and not event.error:
            self._decode_actor = actor
            self._begin("decode", at, {_ACTOR: actor})
        elif event.error and not event.is_migration:  # the decode actor queues it again
            self._prefill_actor = None
            if phase in ("prefill", "decode"):
                self._begin("wait", at, {_ACTOR: actor})

    def _begin_prefill(self, actor: str, at: float) -> None:
        self._prefill_actor = None
        self._begin("prefill", at, {_ACTOR: actor, "tandem.input_tokens": self._generation.length})

    def _begin(self, name: PhaseName, at: float, attributes: Attributes) -> None:
        if self._phase:
            self._phase = _Phase(name, self._end_phase(at), attributes)

    def _end_phase(self, at: float) -> float:
        """Returns when it ended. Messages take unequal times, so `at` may precede its start."""
        if phase := self._phase:
            at, self._phase = max(at, phase.began), None
            if phase.tokens:
                phase.attributes["tandem.output_tokens"] = phase.tokens
            span = self._http.start_span(phase.name, self._span, phase.began, phase.attributes)
            span.end(self._http.nanoseconds(at))
        return at

    def _add_event(self, name: str, at: float, attributes: Attributes) -> None:
        self._span.add_event(name, attributes, self._http.nanoseconds(at))
