"""Tensor parallelism: each rank runs a narrower model, and their branches' outputs add up."""

from dataclasses import dataclass, replace

from tandem.models.architecture import LM_HEAD, Architecture
from tandem.models.eagle3_spec import Eagle3Spec
from tandem.models.loader.part_hashes import PartHashes
from tandem.models.loader.weight_source import LazyWeight, WeightSource
from tandem.models.specs.shapes import Shapes


@dataclass(frozen=True)
class Shard:
    """One tensor-parallel rank among `size`."""

    rank: int = 0
    size: int = 1

    def span(self, whole: int, part: int) -> range:
        """This rank's `part` indices out of `whole`. If there are fewer parts than ranks,
        neighbouring ranks share one."""
        first = self.rank * (whole // part) // self.size * part
        return range(first, first + part)

    def heads(self, kv_heads: int) -> range:
        """The KV heads that this rank holds."""
        return self.span(kv_heads, max(kv_heads // self.size, 1))


def shard_architecture(
    architecture: Architecture, size: int, whole_experts: bool = False
) -> Architecture:
    """The narrower model that each of `size` tensor-parallel ranks runs. With `whole_experts` the
    routed experts keep their size, and an `ExpertPlacement` says which of them a rank loads."""
    if size == 1:
        return architecture
    c, experts = architecture.config, architecture.experts
    local = {
        "head_dim": c.head_size,
        "num_attention_heads": c.num_attention_heads // size,
        "num_key_value_heads": len(Shard(0, size).heads(c.kv_heads)),
        "intermediate_size": c.intermediate_size // size,
    }
    return replace(
        architecture,
        config=c.model_copy(update=local),
        mixers=tuple(mixer.shard(size) for mixer in architecture.mixers),
        experts=experts and experts.shard(size, whole_experts),
    )


def shard_eagle3(head: Eagle3Spec, size: int) -> Eagle3Spec:
    return replace(head, decoder=shard_architecture(head.decoder, size))


class ShardedWeights:
    """A rank's weights, each sliced along the axis on which its local shape is smaller."""

    def __init__(self, source: WeightSource, shard: Shard, whole: Shapes, local: Shapes) -> None:
        self._source = source
        self._shard = shard
        self._slices = {
            name: (axis, shard.span(length, part))
            for name, shape in whole.items()
            for axis, (length, part) in enumerate(zip(shape, local[name], strict=True))
            if part < length
        }

    def has(self, name: str) -> bool:
        """The ranks' outputs of a row-parallel matrix are summed, so only rank 0 adds its bias.
        A rank holds its rows of the LM head even if they repeat the embedding's, so it takes those
        that are stored and need not compare the two."""
        if name == LM_HEAD and self._shard.size > 1:
            return self._source.stores(name)
        axis, _ = self._slices.get(name.removesuffix(".bias") + ".weight", (0, None))
        return self._source.has(name) and not (axis and self._shard.rank)

    def stores(self, name: str) -> bool:
        return self._source.stores(name)

    def weight(self, name: str) -> LazyWeight:
        whole = self._source.weight(name)
        return whole.part(*self._slices[name]) if name in self._slices else whole

    def part_hashes(self) -> PartHashes:
        return self._source.part_hashes()

    def add_part_hashes(self, hashes: PartHashes) -> None:
        self._source.add_part_hashes(hashes)

    def digest(self) -> str:
        return self._source.digest()
