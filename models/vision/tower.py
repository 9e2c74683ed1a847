"""What the engine knows of a vision tower."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from tandem.core.pictures import Picture
from tandem.ops.tensor import Tensor

if TYPE_CHECKING:
    pass


class VisionTower(Protocol):
    @property
    def layers_run(self) -> int:
        """So far, as a sign of life."""

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        """Their tokens' embeddings, end to end: [max_patches / patches_per_token, hidden].

        On the CPU and under --deterministic, no picture's result depends on the others.
        """
