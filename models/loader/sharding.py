"""A model divided among ranks. Each runs a narrower model, whose branches add up to the whole's."""

from dataclasses import dataclass, replace
from functools import partial

from tandem.core.config import DeviceName
from tandem.core.errors import TandemError
from tandem.models.architecture import Architecture, Shapes
from tandem.models.loader.weight_source import LazyWeight, WeightSource

_SCALE_GROUP = 64  # inputs of a quantized matrix; kGroup in csrc/quant_gemm.h


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def span(self, whole: int, part: int) -> range:
        """This rank's `part` of so many. Where there are fewer parts than ranks, neighbours have
        the same."""
        first = self.rank * (whole // part) // self.size * part
        return range(first, first + part)

    def heads(self, kv_heads: int) -> range:
        return self.span(kv_heads, max(kv_heads // self.size, 1))


def shard_architecture(architecture: Architecture, size: int) -> Architecture:
    """What each of so many ranks runs."""
    if size == 1:
        return architecture
    c, experts = architecture.config, architecture.experts
    own = {
        "head_dim": c.head_size,
        "num_attention_heads": c.num_attention_heads // size,
        "num_key_value_heads": len(Shard(0, size).heads(c.kv_heads)),
        "intermediate_size": c.intermediate_size // size,
    }
    if experts:
        experts = replace(
            experts,
            size=experts.size // size,
            shared_size=experts.shared_size // size,
            vision_size=experts.vision_size // size,
        )
    return replace(architecture, config=c.model_copy(update=own), experts=experts)


def check_tensor_parallel_size(
    architecture: Architecture, device: DeviceName, is_quantized: bool, size: int, flag: str
) -> None:
    fault_at = partial(_fault, architecture, device, is_quantized)
    if fault := fault_at(size):
        sizes = range(1, architecture.config.num_attention_heads + 1)
        fit = ", ".join(str(n) for n in sizes if not fault_at(n))
        raise TandemError(f"{flag} {size} {fault}; this model allows {fit}")


def _fault(
    architecture: Architecture, device: DeviceName, is_quantized: bool, size: int
) -> str | None:
    c, experts = architecture.config, architecture.experts
    heads = {"attention heads": c.num_attention_heads}
    heads |= {"KV heads": c.kv_heads} if size % c.kv_heads else {}
    inputs = {"intermediate units": c.intermediate_size}  # of the matrices whose outputs add up
    if experts:
        inputs |= {"units of an expert": experts.size, "shared units": experts.shared_size}
        inputs["units of a vision expert"] = experts.vision_size
    for what, count in (heads | inputs).items():
        if count % size:
            return f"does not divide the model's {count:,} {what}"
    if is_quantized and size > 1:  # a cut through a group would make other weights of it
        _, inputs["outputs of attention"] = architecture.layer_shapes(0)["self_attn.o_proj.weight"]
        for what, count in inputs.items():
            if count // size % _SCALE_GROUP:
                return (
                    f"leaves each rank {count // size:,} of the {count:,} {what}, but "
                    f"--quantization needs a multiple of {_SCALE_GROUP}"
                )
    try:
        shard_architecture(architecture, size).check(device)
    except TandemError as error:
        return f"leaves each rank a model that cannot run ({error})"
    return None


class ShardedWeights:
    """A rank's weights, each cut along the axis on which its own shape is less than the whole."""

    def __init__(self, source: WeightSource, shard: Shard, whole: Shapes, own: Shapes) -> None:
        self._source = source
        self._shard = shard
        self._cuts = {
            name: (axis, shard.span(length, part))
            for name, shape in whole.items()
            for axis, (length, part) in enumerate(zip(shape, own[name], strict=True))
            if part < length
        }

    def has(self, name: str) -> bool:
        """A matrix that is cut by inputs gives a sum over the ranks, so only one adds its bias."""
        axis, _ = self._cuts.get(name.removesuffix(".bias") + ".weight", (0, None))
        return self._source.has(name) and not (axis and self._shard.rank)

    def weight(self, name: str) -> LazyWeight:
        whole = self._source.weight(name)
        return whole.part(*self._cuts[name]) if name in self._cuts else whole

    def digest(self) -> str:
        return self._source.digest()
