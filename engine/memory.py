"""Whether a model fits its device, and how many KV blocks fit beside it."""

import math
import sys
from dataclasses import dataclass

from tandem.core.config import EngineConfig, Quantization
from tandem.core.errors import TandemError, gib
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.kv_layout import KVLayout
from tandem.models.architecture import OUTPUT, Architecture
from tandem.models.layers import Precision
from tandem.models.sharding import narrowed
from tandem.ops.device import Device
from tandem.ops.driver import Card, Driver, DriverError

_MIB = 1 << 20
_GPU_UNMEASURED = 1024 * _MIB  # the CUDA context, made before we measure, and the graphs, after
_CPU_POOL = 384 * _MIB  # other programs need memory too, and a CPU runs few requests at once


def weight_bytes(architecture: Architecture, quantization: Quantization | None, ranks: int) -> int:
    """Of one rank. It leaves out scales, padding and an MTP head, so it is never too high."""
    precision, bits = Precision.of(quantization, bool(architecture.experts)), 0
    for name, shape in narrowed(architecture, ranks).weight_shapes().items():
        each = precision.experts if ".experts." in name else precision.dense
        count = math.prod(shape) // (ranks if name == OUTPUT else 1)
        bits += count * (each if "_proj" in name else 16)
    return bits // 8


@dataclass(frozen=True)
class Footprint:
    """The least that one rank takes of a card. What passes here may still run out later."""

    architecture: Architecture
    config: EngineConfig
    ranks: int  # of its actor

    def require_room(self, card: Card, free: int, sharers: int, unloaded: int = 1) -> None:
        """Of the card's `sharers`, so many have yet to take their memory."""
        if self.config.num_blocks:  # nobody is held to a share then
            sharers = unloaded
        needed = self._bytes(self.config.quantization)
        if needed > self._share(card, sharers):
            raise self._too_large(card, sharers)
        if needed * unloaded > free:
            raise TandemError(
                f"the {card.name} has only {gib(free)} of its {gib(card.total_bytes)} free, and "
                f"the model needs at least {gib(needed * unloaded)}; stop the other programs that "
                "nvidia-smi shows, choose another card with CUDA_VISIBLE_DEVICES, or use "
                "--device cpu"
            )

    def _too_large(self, card: Card, sharers: int) -> TandemError:
        config, share = self.config, self._share(card, sharers)
        needed, remedies = self._bytes(config.quantization), []
        if sharers > 1 and needed <= self._share(card, 1):
            remedies.append("one actor a card (on a single card, --prefill 0 --decode 1)")
        if needed <= card.total_bytes / sharers:
            remedies.append("a higher --gpu-memory-utilization")
        for rounding in ("wint8", "wint4"):
            if (less := self._bytes(rounding)) <= share:
                remedies.append(f"--quantization {rounding} ({gib(less)})")
        remedies += ["more cards with --tensor-parallel-size", "or --device cpu"]
        whose = "a rank of the model" if self.ranks > 1 else "the model"
        taker = f"each of {sharers} actors" if sharers > 1 else "an actor"
        return TandemError(
            f"{whose} needs at least {gib(needed)}, but {taker} gets {gib(share)} of the "
            f"{card.name}'s {gib(card.total_bytes)}; try {', '.join(remedies)}"
        )

    def _bytes(self, quantization: Quantization | None) -> int:
        beside = 0 if self.config.num_blocks else _GPU_UNMEASURED
        return weight_bytes(self.architecture, quantization, self.ranks) + beside

    def _share(self, card: Card, sharers: int) -> int:
        utilization = 1 if self.config.num_blocks else self.config.gpu_memory_utilization
        return int(card.total_bytes * utilization / sharers)


def fit_to_cards(footprint: Footprint, processes: int, per_card: int | None) -> float:
    """Checks the cards of this machine that so many ranks will use. Returns the share of each
    that they may divide, which is lower than was asked if other programs hold the rest."""
    asked = utilization = footprint.config.gpu_memory_utilization
    try:
        driver = Driver()
        cards = driver.cards()[driver.current_card().ordinal :]
        spread = 1 if footprint.ranks > 1 else math.ceil(processes / len(cards))
        sharers = min(per_card or spread, processes)
        for card, first in zip(cards, range(0, processes, sharers), strict=False):
            free, here = driver.free_bytes(card), min(sharers, processes - first)
            footprint.require_room(card, free, sharers, here)
            # A lone actor takes what is free. Of several, the first would leave the others none.
            is_short = free + _GPU_UNMEASURED < utilization * card.total_bytes
            if is_short and here > 1 and not footprint.config.num_blocks:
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
            f"MiB an actor, with {gib(free)} of {gib(total)} free); use fewer actors or a lower "
            "--max-num-batched-tokens, raise --gpu-memory-utilization, or stop other programs"
        )
    return room // layout.block_bytes
