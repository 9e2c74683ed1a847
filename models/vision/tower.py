"""What the engine knows of a vision tower."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from tandem.core.config import DeviceName
from tandem.core.pictures import Picture
from tandem.ops.tensor import Tensor

if TYPE_CHECKING:
    from tandem.models.layers.layer_loader import Loader


class Tower(Protocol):
    @property
    def layers_run(self) -> int:
        """So far, as a sign of life."""

    def __call__(self, pictures: Sequence[Picture]) -> Tensor:
        """Their tokens' embeddings, end to end: [max_patches / patches_per_token, hidden].

        On the CPU and under --deterministic, no picture's result depends on the others.
        """


class TowerDesign(Protocol):
    """A frozen dataclass, with all that affects the tower's arithmetic."""

    @property
    def patch_size(self) -> int: ...

    @property
    def patches_per_token(self) -> int:
        """Of one frame."""

    @property
    def largest(self) -> int:
        """The most patches that one picture may have."""

    def faults(self, device: DeviceName) -> dict[str, bool]: ...

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Its weights, by the names that `layout.published_name` gives them."""

    def load(self, load: "Loader", max_patches: int) -> Tower:
        """For pictures of so many patches together."""
