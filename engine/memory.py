"""Whether a model fits its device, and how many KV blocks fit beside it."""

import math
import sys
from dataclasses import dataclass

from tandem.core.config import EngineConfig, Quantization, ServeConfig
from tandem.core.errors import TandemError, format_gib
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_cache.kv_layout import KVLayout
from tandem.models.architecture import LM_HEAD, Architecture
from tandem.models.layers.linear import Precision
from tandem.models.loader.sharding import shard_architecture
from tandem.ops.device import Device
from tandem.ops.driver import Driver, DriverError, GpuInfo

_MIB = 1 << 20
_GPU_UNMEASURED = 1024 * _MIB  # the CUDA context, made before we measure, and the graphs, after
_CPU_POOL = 384 * _MIB  # other programs need memory too, and a CPU runs few requests at once


def weight_bytes(architecture: Architecture, quantization: Quantization | None, ranks: int) -> int:
    """Of one rank. It leaves out scales, padding and an MTP head, so it is never too high."""
    precision, bits = Precision.of(quantization, bool(architecture.experts)), 0
    for name, shape in shard_architecture(architecture, ranks).weight_shapes().items():
        each = precision.experts if ".experts." in name else precision.dense
        count = math.prod(shape) // (ranks if name == LM_HEAD else 1)
        bits += count * (each if "_proj" in name else 16)
    return bits // 8


@dataclass(frozen=True)
class Footprint:
    """The least that one rank takes of a card. What passes here may still run out later."""

    architecture: Architecture
    config: EngineConfig
    ranks: int  # of its actor

    def require_room(self, card: GpuInfo, free: int, sharers: int, unloaded: int = 1) -> None:
        """Of the card's `sharers`, so many have yet to take their memory."""
        if self.config.num_blocks:  # nobody is held to a share then
            sharers = unloaded
        needed = self._bytes(self.config.quantization)
        if needed > self._share(card, sharers):
            raise self._too_large(card, sharers)
        if needed * unloaded > free:
            raise TandemError(
                f"the {card.name} has only {format_gib(free)} of its {format_gib(card.total_bytes)} free, and "
                f"the model needs at least {format_gib(needed * unloaded)}; stop the other programs that "
                "nvidia-smi shows, choose another card with CUDA_VISIBLE_DEVICES, or use "
                "--device cpu"
            )

    def _too_large(self, card: GpuInfo, sharers: int) -> TandemError:
        config, share = self.config, self._share(card, sharers)
        needed, remedies = self._bytes(config.quantization), []
        if sharers > 1 and needed <= self._share(card, 1):
            remedies.append(
                "fewer actors a card (--prefill 0, or a lower --decode, --max-actors or "
                "--actors-per-device)"
            )
        if needed <= card.total_bytes / sharers:
            remedies.append("a higher --gpu-memory-utilization")
        for rounding in ("wint8", "wint4"):
            if (less := self._bytes(rounding)) <= share:
                remedies.append(f"--quantization {rounding} ({format_gib(less)})")
        remedies += ["more cards with --tensor-parallel-size", "or --device cpu"]
        whose = "a rank of the model" if self.ranks > 1 else "the model"
        taker = f"each of {sharers} actors" if sharers > 1 else "an actor"
        return TandemError(
            f"{whose} needs at least {format_gib(needed)}, but {taker} gets {format_gib(share)} of the "
            f"{card.name}'s {format_gib(card.total_bytes)}; try {', '.join(remedies)}"
        )

    def _bytes(self, quantization: Quantization | None) -> int:
        beside = 0 if self.config.num_blocks else _GPU_UNMEASURED
        return weight_bytes(self.architecture, quantization, self.ranks) + beside

    def _share(self, card: GpuInfo, sharers: int) -> int:
        utilization = 1 if self.config.num_blocks else self.config.gpu_memory_utilization
        return int(card.total_bytes * utilization / sharers)


def fit_to_cards(architecture: Architecture, config: EngineConfig) -> float:
    """Checks the cards of this machine that a start will use. Returns the share of each that its
    actors may divide, which is lower than was asked if other programs hold the rest."""
    asked = utilization = config.gpu_memory_utilization
    try:
        driver = Driver()
        cards = driver.gpus()[driver.current_gpu().ordinal :]
        ranks, sharers, counts = _placement(config, len(cards))
        for card, count in zip(cards, counts, strict=False):
            free = driver.free_bytes(card)
            Footprint(architecture, config, ranks).require_room(card, free, sharers, count)
            # A lone actor takes what is free. Of several, the first would leave the others none.
            is_short = free + _GPU_UNMEASURED < utilization * card.total_bytes
            if is_short and count > 1 and not config.num_blocks:
                utilization = free / card.total_bytes
    except DriverError as error:
        raise TandemError(f"{error}, or use --device cpu") from None
    if utilization < asked:
        print(
            f"Other programs hold part of the GPU, so the actors divide {utilization:.0%} of it "
            f"and not {asked:.0%}.",
            file=sys.stderr,
        )
    return utilization


def _placement(config: EngineConfig, cards: int) -> tuple[int, int, list[int]]:
    """The largest actor's ranks, the most that may share a card, and how many start on each."""
    if not isinstance(config, ServeConfig):
        return config.tensor_parallel_size, 1, [1] * config.tensor_parallel_size
    sharers, total = config.ranks_per_device(True, cards), config.launch_ranks
    if config.actors_per_device or config.max_ranks > 1:  # Ray fills one card before the next
        counts = [min(sharers, total - first) for first in range(0, total, sharers)]
    else:
        counts = [len(range(card, total, cards)) for card in range(min(cards, total))]
    return config.max_ranks, sharers, counts


def pool_blocks(
    config: EngineConfig,
    limits: BatchLimits,
    device: Device,
    layout: KVLayout,
    free_before: int,
    sharers: int,
) -> int:
    """Once the model has loaded and run its largest step."""
    free, total = device.memory()
    if config.num_blocks:
        if (size := config.num_blocks * layout.block_bytes) > free:
            raise TandemError(
                f"--num-blocks {config.num_blocks} takes {size // _MIB:,} MiB "
                f"but {free // _MIB:,} MiB are free"
            )
        return config.num_blocks

    one_request = limits.blocks_for(limits.max_length) * layout.block_bytes
    if device.name == "cuda":
        share = int(total * config.gpu_memory_utilization / sharers)
        room = min(share - (free_before - free), free) - _GPU_UNMEASURED
    else:
        room = min(free // 2 // sharers, max(_CPU_POOL, one_request))
    if room < layout.block_bytes:
        raise TandemError(
            f"no memory is left for KV blocks beside the model ({(free_before - free) // _MIB:,} "
            f"MiB an actor, with {format_gib(free)} of {format_gib(total)} free); use fewer actors or a lower "
            "--max-num-batched-tokens, raise --gpu-memory-utilization, or stop other programs"
        )
    return room // layout.block_bytes
