"""Migrates requests from the fullest decode actor to the emptiest, then the next pair."""

from collections.abc import Mapping, Sequence

from tandem.cluster.common.messages import ActorSnapshot, Decision
from tandem.core.messages import MigrateRequests

_COOLDOWN_SECONDS = 2.0  # for both actors' reports to show the last migration
_CROWDED = 0.75
_MIN_GAP = 0.25  # half of it is moved, so a migration cannot cause its own reverse


def balance(
    actors: Sequence[ActorSnapshot], last_migrations: Mapping[str, float], now: float
) -> tuple[dict[str, float], list[Decision]]:
    cooling_down = {
        actor: when for actor, when in last_migrations.items() if now - when < _COOLDOWN_SECONDS
    }
    ranked = sorted(
        (a for a in actors if a.serves("decode") and a.id not in cooling_down), key=_demand
    )
    decisions = []
    for target, source in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
        gap = _demand(source) - _demand(target)
        is_crowded = _demand(source) > _CROWDED or source.status.report.waiting
        if gap < _MIN_GAP or not is_crowded or target.status.report.waiting:
            continue
        report = source.status.report
        blocks = min(gap / 2, _CROWDED - target.usage) / _demand(source) * _blocks_wanted(source)
        if blocks >= 1:
            reason = (
                f"{source.usage:.0%} in use and {report.waiting} waiting, against "
                f"{target.usage:.0%} on {target.id}"
            )
            decisions.append(Decision(source.id, reason, MigrateRequests(int(blocks), target.id)))
            cooling_down[source.id] = cooling_down[target.id] = now
    return cooling_down, decisions


def _blocks_wanted(actor: ActorSnapshot) -> float:
    report = actor.status.report
    return report.blocks.used + report.queued_tokens / actor.info.endpoint.fingerprint.block_size


def _demand(actor: ActorSnapshot) -> float:
    """Its usage if all that wait were admitted."""
    report = actor.status.report
    by_rows = (report.running + report.waiting) / actor.info.max_rows
    return max(_blocks_wanted(actor) / report.blocks.total, by_rows)
