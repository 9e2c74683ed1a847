"""What the code that loads a model needs of the other ranks."""

from typing import Protocol

from tandem.models.loader.sharding import Shard
from tandem.ops.device import Device


class RankGroup(Protocol):
    """One rank's view of its engine's ranks: a `Leader`, a `Follower` or a `SingleRank`."""

    shard: Shard

    def join(self, device: Device) -> None:
        """Makes the device's collectives work."""

    def all_reduce_min(self, number: int) -> int:
        """Waits for every rank's number, and returns the smallest."""

    def barrier(self) -> None:
        """Waits until every rank has come this far."""
        self.all_reduce_min(0)


class SingleRank(RankGroup):
    """For an engine without tensor parallelism."""

    shard = Shard()

    def join(self, device: Device) -> None:
        pass

    def all_reduce_min(self, number: int) -> int:
        return number
