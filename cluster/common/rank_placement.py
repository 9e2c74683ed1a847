"""Where a worker's tensor-parallel ranks run in its placement group, and how to find them."""

from contextlib import suppress
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

_NAMESPACE = "tandem-ranks"  # of the ranks after the first, so that none is taken for a worker
RESOURCE_NAMES = {"num_cpus": "CPU", "num_gpus": "GPU"}


def follower_options(actor: str, rank: int) -> dict[str, Any]:
    """Call it in rank 0's actor, which then owns the follower: the two end together."""
    group = ray.util.get_current_placement_group()
    assert group is not None
    return bundle_options(group, rank) | {"name": f"{actor}/{rank}", "namespace": _NAMESPACE}


def follower_handles(actor: str, ranks: int) -> list[Any]:
    """The handles of the actor's living followers."""
    handles = []
    for rank in range(1, ranks):
        with suppress(ValueError):
            handles.append(ray.get_actor(f"{actor}/{rank}", _NAMESPACE))
    return handles


def bundle_options(group: PlacementGroup, rank: int) -> dict[str, Any]:
    bundle = group.bundle_specs[rank]
    resources = {option: bundle.get(name, 0) for option, name in RESOURCE_NAMES.items()}
    return resources | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank)}
