"""The interface through which the engine runs a vision tower."""

from collections.abc import Sequence
from typing import Protocol

from tandem.core.pictures import Picture
from tandem.ops.tensor import Tensor


class VisionTower(Protocol):
    features: int = 1  # of a token: its embedding, then one for each deep-stack layer

    @property
    def layers_run(self) -> int:
        """Counts up, so that the watchdog sees progress within a step."""

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        """The pictures' tokens, in order: [max_patches / patches_per_token, features * hidden].

        On the CPU and under --deterministic, no picture's result depends on the others.
        """
