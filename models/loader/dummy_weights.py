"""Random weights, for --load-format dummy."""

import hashlib
import json
import zlib

from tandem.models.architecture import Shapes
from tandem.models.loader.weight_source import LazyWeight, RandomWeight


class DummyWeights:
    """Random, and the same in every process and on every device."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes

    def has(self, name: str) -> bool:
        return name in self._shapes

    def weight(self, name: str) -> LazyWeight:
        shape = self._shapes[name]
        mean = 1.0 if len(shape) == 1 and name.endswith(".weight") else 0.0  # 1 for a norm's weight
        # A bias as large as the weights would send all tokens to the same few experts.
        deviation = 1e-4 if "correction_bias" in name else shape[-1] ** -0.5
        seed = zlib.crc32(name.encode())
        return RandomWeight(whole=shape, mean=mean, deviation=deviation, seed=seed)

    def digest(self) -> str:
        shapes = json.dumps(self._shapes, sort_keys=True)
        return f"dummy-{hashlib.sha256(shapes.encode()).hexdigest()[:16]}"
