"""A placement group for each actor of several ranks, with a bundle a rank, all on one node, and
one for each card of `cards.py`.

A group is detached like its actors and has its actor's or card's name, so any controller finds it.
Removing it kills whatever still runs in it, frozen ranks too.
"""

from collections.abc import Callable
from typing import Any

import ray
from ray._raylet import PlacementGroupID
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tandem.cluster.common.rank_placement import (
    RESOURCE_NAMES,
    bundle_options,
)

_PREFIX = "tandem-"  # other programs' groups are in the same table


def reserve_group(actor: str, ranks: int, resources: dict[str, float]) -> dict[str, Any]:
    """Returns the options for the first rank. `resources` are such options too, and each rank's."""
    if ranks == 1:
        return resources
    bundle = {RESOURCE_NAMES[option]: amount for option, amount in resources.items() if amount}
    group = ray.util.placement_group([bundle] * ranks, "STRICT_PACK", _PREFIX + actor, "detached")
    return bundle_options(group, 0)


def gpu_group_options(card: str, resources: dict[str, float]) -> dict[str, Any]:
    """Returns the options for an actor on that card, whose group is made if there is none."""
    if entry := groups().get(card):
        group = _group_of(entry)
    else:
        group = ray.util.placement_group([{"GPU": 1}], name=_PREFIX + card, lifetime="detached")
    return resources | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0)}


def groups() -> dict[str, dict[str, Any]]:
    """Our entries in Ray's table, by the name of their actor or card."""
    return {
        entry["name"].removeprefix(_PREFIX): entry
        for entry in ray.util.placement_group_table().values()
        if entry["name"].startswith(_PREFIX) and entry["state"] != "REMOVED"
    }


def remove_groups(is_gone: Callable[[str], bool]) -> None:
    """Removes the groups of the actors and cards for whose names `is_gone` holds."""
    for name, entry in groups().items():
        if is_gone(name):
            ray.util.remove_placement_group(_group_of(entry))


def _group_of(entry: dict[str, Any]) -> PlacementGroup:
    return PlacementGroup(PlacementGroupID.from_hex(entry["placement_group_id"]))
