"""The part of a layer that mixes tokens: attention, latent attention or a recurrence."""

from typing import ClassVar, Protocol, Self

from tandem.core.config import DeviceName
from tandem.models.specs.kv_cache import KVCacheSpec
from tandem.models.specs.shapes import Shapes


class MixerSpec(Protocol):
    """A frozen dataclass with all that affects its arithmetic. `layers/mixers.py` builds it."""

    module: ClassVar[str]  # its name in a layer's weights
    output: ClassVar[str]  # the name of its last matrix, whose outputs the ranks add up

    def weight_shapes(self, hidden: int) -> Shapes: ...

    def cache_spec(self) -> KVCacheSpec: ...

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        """Each feature that the kernels cannot run on this device, and whether it is used."""

    def divided_counts(self, ranks: int) -> dict[str, int]:
        """What so many ranks must divide evenly, by its name in an error."""

    def shard(self, ranks: int) -> Self:
        """The narrower mixer that each of them runs."""
