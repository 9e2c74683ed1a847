"""All three ranges together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tandem.cluster.controller.policy.autoscaler import Sizes, resize
from tandem.cluster.controller.policy.bounds import ROLES, Bounds, Decision, Held, Seen
from tandem.cluster.controller.policy.load_balancer import balance
from tandem.cluster.controller.policy.reconciler import staff
from tandem.cluster.controller.policy.role_load import Loads, observe
from tandem.cluster.controller.policy.watermarks import Turnover, adjust
from tandem.core.messages import RoleName

TICK_SECONDS = 0.5


@dataclass(frozen=True)
class Memory:
    """Only for damping. A new controller makes do without its predecessor's."""

    sizes: Sizes
    loads: Loads
    turnovers: dict[str, Turnover] = field(default_factory=dict)
    last_moves: dict[str, float] = field(default_factory=dict)


def decide(
    bounds: Bounds,
    memory: Memory | None,
    actors: Sequence[Seen],
    starting: Mapping[str, RoleName],
    held: Held,
    now: float,
) -> tuple[Memory, list[Decision]]:
    memory = memory or Memory(Sizes(_as_found(bounds, actors, starting)), Loads(now))
    if not bounds.rebalance:
        return memory, list(staff(bounds.launch, actors, starting, may_switch=False))

    loads = observe(memory.loads, actors, held, now, memory.sizes.swings.smoothing_seconds)
    sizes = resize(bounds, memory.sizes, loads)
    decisions = list(staff(sizes.wanted, actors, starting, bounds.may_trade))
    leaving = {decision.actor for decision in decisions}
    staying = [actor for actor in actors if actor.serves("decode") and actor.id not in leaving]
    last_moves, moves = balance(staying, memory.last_moves, now)
    turnovers = {}
    for actor in staying:
        turnovers[actor.id], decision = adjust(actor, memory.turnovers.get(actor.id))
        decisions += [decision] if decision else []
    return Memory(sizes, loads, turnovers, last_moves), decisions + moves


def _as_found(
    bounds: Bounds, actors: Sequence[Seen], starting: Mapping[str, RoleName]
) -> dict[RoleName, int]:
    """The split that an earlier controller left, with the actors that have died since."""
    found = Counter([*starting.values(), *(actor.counts_as for actor in actors)])
    wanted = {r: min(max(found[r], bounds.fewest[r]), bounds.most[r]) for r in ROLES}
    while sum(wanted.values()) < bounds.fewest_in_all:
        wanted[min(ROLES, key=lambda role: wanted[role] - bounds.launch[role])] += 1
    while sum(wanted.values()) > bounds.most_in_all:
        wanted[max(ROLES, key=lambda role: wanted[role] - bounds.launch[role])] -= 1
    return wanted
