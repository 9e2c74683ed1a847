"""Ray placement groups: one for each actor that has several ranks or starts in an update, with a
bundle a rank on one node, and one for each GPU of gpu_placement.py.

A group is detached like its actors and has its actor's or GPU's name, so any controller finds it.
Removing it kills whatever still runs in it, frozen ranks too.
"""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.cluster.common import ray_compat
from tandem.cluster.common.names import launch_of
from tandem.cluster.common.rank_placement import RESOURCE_NAMES, bundle_options

_PREFIX = "tandem-"  # other programs' groups are in the same table


def reserve_group(actor: str, ranks: int, resources: dict[str, float]) -> dict[str, Any]:
    """Returns the actor options of the first rank. `resources` are the options of each rank."""
    bundle = {RESOURCE_NAMES[option]: amount for option, amount in resources.items() if amount}
    group = ray.util.placement_group([bundle] * ranks, "STRICT_PACK", _PREFIX + actor, "detached")
    return bundle_options(group, 0)


def gpu_group_options(gpu: str, resources: dict[str, float]) -> dict[str, Any]:
    """Returns the options for an actor on that GPU, whose group is made if there is none."""
    if info := list_groups().get(gpu):
        group = ray_compat.placement_group_handle(info)
    else:
        group = ray.util.placement_group([{"GPU": 1}], name=_PREFIX + gpu, lifetime="detached")
    return resources | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}


def list_groups() -> dict[str, ray_compat.PlacementGroupInfo]:
    """Those of any launch, by the name of their actor or GPU."""
    groups = ray_compat.placement_groups(_PREFIX)
    return {name: info for name, info in groups.items() if launch_of(name)}


def waits_for_room(actor: str) -> bool:
    """Whether it would fit if others left. False for an actor with no group, since Ray does not
    say why one of those has not started."""
    groups = (info for name, info in list_groups().items() if actor.startswith(name))
    return any(info.is_unplaced and not info.is_too_large for info in groups)


def remove_groups(launch: str, is_unused: Callable[[str], bool]) -> None:
    """Removes the launch's groups for whose names `is_unused` holds."""
    for name, info in list_groups().items():
        if launch_of(name) == launch and is_unused(name):
            ray.util.remove_placement_group(ray_compat.placement_group_handle(info))
