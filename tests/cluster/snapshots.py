"""Actors as a router or a policy sees them."""

from tandem.cluster.common.messages import ActorSnapshot
from tandem.core.block_counts import BlockCounts
from tandem.core.fingerprint import Fingerprint
from tandem.core.messages import ActorInfo, ActorStatus, Endpoint
from tandem.core.stats import Counters, EngineStats
from tests.helpers.step_costs import BUDGET


def actor_snapshot(name, role="decode", state="serving", blocks=100, used=0, busy=0, **fields):
    endpoint = Endpoint(name, Fingerprint(16, "", "", "", "", "", ""), blocks, {})
    counters = Counters(**{key: fields.pop(key) for key in vars(Counters()) if key in fields})
    fields = {"running": 0, "waiting": 0, "transfer_bytes": {}, "step_budget": BUDGET} | fields
    report = EngineStats(
        blocks=BlockCounts(blocks, blocks - used, 0, used), counters=counters, **fields
    )
    return ActorSnapshot(ActorInfo("", 0, endpoint, 64), ActorStatus(role, state, report, busy))
