"""The interface through which the engine runs a vision tower."""

from collections.abc import Sequence
from typing import Protocol

from tandem.core.pictures import Picture
from tandem.ops.tensor import Tensor


class VisionTower(Protocol):
    @property
    def layers_run(self) -> int:
        """Counts up, so that the watchdog sees progress within a step."""

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        """The pictures' token embeddings, in order: [max_patches / patches_per_token, hidden].

        On the CPU and under --deterministic, no picture's result depends on the others.
        """
