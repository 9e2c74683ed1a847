"""NEEDS A DOCSTRING."""

import math
import time
from dataclasses import dataclass

import ray

from tandem.core.config import ServeConfig
from tandem.engine.spec import EngineSpec


@dataclass(frozen=True)
class RankResources:
    """What a rank asks of Ray. An actor that fits on no node makes Ray's autoscaler add a node."""

    sharers: int
    devices: int  # that the cluster has now
    resources: dict[str, float]
    prefix: str  # of the names of this launch's actors; a later launch's sorts later
    spreads: bool = False  # whether we choose each actor's card, and not Ray

    @classmethod
    def of(cls, config: ServeConfig, spec: EngineSpec) -> "RankResources":
        on_gpu = spec.device == "cuda"
        counts = [
            n["Resources"].get("GPU" if on_gpu else "CPU", 0) for n in ray.nodes() if n["Alive"]
        ]
        devices = int(sum(counts if on_gpu else map(bool, counts)))
        sharers = config.ranks_per_device(on_gpu, devices)
        if on_gpu:
            whole = int(bool(devices or config.actors_per_device or config.max_ranks > 1))
        else:  # cores are shared freely, unless the flag says otherwise
            whole = min(filter(None, counts), default=1) if config.actors_per_device else 0
        part = whole // sharers or math.floor(1e4 * whole / sharers) / 1e4  # as Ray wants it
        # The sliver keeps actors off a head that offers no cores.
        resources = {"num_cpus": 0, "num_gpus": part} if on_gpu else {"num_cpus": part or 1e-4}
        spreads = on_gpu and not config.actors_per_device and sharers > 1 and devices > 1
        return cls(sharers, devices, resources, f"actor-{int(time.time()):08x}", spreads)
