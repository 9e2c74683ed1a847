"""Spreads actors that may share a GPU over all the cards.

Ray puts a fraction of a GPU on the fullest card that has room, and cannot be asked for a certain
card. So each card in use is held whole by a placement group, and actors take fractions of that.
A group's name starts the names of its actors, from which any controller knows how full it is.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray

from tandem.cluster.controller.placement import gpu_group_options, groups

_UNPLACED = ("NO_RESOURCES", "INFEASIBLE")  # not a new group, which Ray has yet to look at


@dataclass(frozen=True)
class GpuGroup:
    name: str
    actors: int
    is_pending: bool = False  # no GPU is free for its group, which is a demand on the autoscaler


def choose_gpu(cards: Sequence[GpuGroup], gpus: int, sharers: int) -> GpuGroup | None:
    """The card for one more actor, or None for a new one. `gpus` is the number worth asking for."""
    if len(cards) < gpus:
        return None
    with_room = [card for card in cards if card.actors < sharers]
    return min(with_room, key=lambda card: (card.is_pending, card.actors), default=None)


class GpuPlacement:
    """Of one launch. The methods take the names of all its actors."""

    def __init__(self, prefix: str, sharers: int, resources: dict[str, float]) -> None:
        self._prefix = prefix
        self._sharers = sharers
        self._resources = resources

    def reserve(self, actors: Collection[str], may_add: bool) -> tuple[str, dict[str, Any]]:
        """Returns the start of a new actor's name, and its options. Without `may_add`, it gets
        a new card only if all others are full."""
        cards, gpus = self._usable(actors)
        if card := choose_gpu(cards, gpus if may_add else 0, self._sharers):
            name = card.name
        else:
            taken = groups()
            name = next(new for n in count() if (new := f"{self._prefix}{n}-") not in taken)
        return name, gpu_group_options(name, self._resources)

    def should_move(self, actor: str, actors: Collection[str]) -> bool:
        """Whether it waits for a GPU although another card has room."""
        cards, _ = self._usable(actors)
        waits = any(card.is_pending and actor.startswith(card.name) for card in cards)
        best = choose_gpu(cards, 0, self._sharers)
        return waits and best is not None and not best.is_pending

    def _usable(self, actors: Collection[str]) -> tuple[list[GpuGroup], int]:
        """Our cards and the cluster's number of GPUs, without nodes that are shutting down."""
        draining = ray._private.state.state.get_draining_nodes()
        cards = [
            GpuGroup(
                name,
                sum(actor.startswith(name) for actor in actors),
                entry["state"] != "CREATED" and entry["stats"]["scheduling_state"] in _UNPLACED,
            )
            for name, entry in sorted(groups().items())
            if name.startswith(self._prefix) and entry["bundles_to_node_id"][0] not in draining
        ]
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]
        return cards, int(sum(node["Resources"].get("GPU", 0) for node in nodes))
