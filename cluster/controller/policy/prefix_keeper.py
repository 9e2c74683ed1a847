"""Before a drained actor is stopped, its latest used prefixes go to one that stays."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tandem.cluster.common.messages import ActorSnapshot, Decision, StartActor, StopActor
from tandem.core.messages import MigratePrefixes


def keep_prefixes(
    decisions: Sequence[Decision],
    actors: Sequence[ActorSnapshot],
    starting: int,
    has_room_for: Callable[[int], bool],  # so many actors at once
) -> Iterator[Decision]:
    """Replaces the stops of actors that have prefixes to offer. With no actor to take them, a stop
    waits for one that is starting, unless that needs the room."""
    starting += sum(isinstance(decision.action, StartActor) for decision in decisions)
    by_id = {actor.id: actor for actor in actors if actor.status.has_prefixes}
    for decision in decisions:
        if decision.action != StopActor() or not (actor := by_id.get(decision.actor)):
            yield decision
        elif target := _choose_target(actor, actors):
            yield Decision(actor.id, f"its cached prefixes to {target}", MigratePrefixes(target))
        elif not (starting and has_room_for(len(actors) + starting)):
            yield decision


def _choose_target(source: ActorSnapshot, actors: Iterable[ActorSnapshot]) -> str | None:
    """The least used of the same role, to which its requests' next turns will go anyway."""
    fingerprint, role = source.info.endpoint.fingerprint, source.status.role
    able = [a for a in actors if a.next_role and a.info.endpoint.fingerprint == fingerprint]
    best = min(able, key=lambda actor: (actor.next_role != role, actor.usage), default=None)
    return best.id if best else None
