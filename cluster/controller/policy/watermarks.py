"""A decode actor's headroom: how much KV is kept free for each running request to grow into.

A preemption doubles it. It shrinks slowly, after turnovers of requests in which some waited and
the pool stayed well short of full, since a change takes a long request's life to show.
"""

from dataclasses import dataclass, replace

from tandem.cluster.common.messages import ActorSnapshot, Decision
from tandem.core.messages import SetHeadroom

_FULL = 0.85
_TURNOVERS = 3
_STEP = 0.85  # a smaller change is not worth a decision
_MIN_TOKENS = 16


@dataclass(frozen=True)
class Turnover:
    """What an actor has shown since its headroom was last looked at."""

    preemptions: int  # the actor's counts at its start
    finished: int
    peak: float = 0
    some_waited: bool = False


def adjust_headroom(
    actor: ActorSnapshot, turnover: Turnover | None
) -> tuple[Turnover, Decision | None]:
    report = actor.status.report
    counters, headroom = report.counters, report.headroom
    fresh = Turnover(counters.preemptions, counters.finished)
    if turnover is None:
        return fresh, None
    if preempted := counters.preemptions - turnover.preemptions:
        # No request has shown a need for more than twice the longest output.
        wanted = max(
            min(2 * (headroom or report.longest_output), 2 * report.longest_output), _MIN_TOKENS
        )
        is_more = _STEP * wanted > (headroom or 0)
        return fresh, _set_headroom(actor, wanted, f"{preempted} preemptions") if is_more else None

    peak, some_waited = max(turnover.peak, actor.usage), turnover.some_waited or report.waiting > 0
    if counters.finished - turnover.finished <= _TURNOVERS * max(report.running, 8):
        return replace(turnover, peak=peak, some_waited=some_waited), None
    if headroom and headroom > _MIN_TOKENS and some_waited and peak < _FULL:
        wanted = max(int(headroom * min(max(peak / _FULL, 0.5), _STEP)), _MIN_TOKENS)
        return fresh, _set_headroom(
            actor, wanted, f"requests waited with {peak:.0%} in use at most"
        )
    return fresh, None


def _set_headroom(actor: ActorSnapshot, tokens: int, why: str) -> Decision:
    reason = f"{why}, so each request keeps {tokens} tokens to grow"
    return Decision(actor.id, reason, SetHeadroom(tokens))
