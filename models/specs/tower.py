"""A vision tower, as the rest of the model sees it."""

from typing import Protocol

from tandem.core.config import DeviceName
from tandem.models.specs.shapes import Shapes


class TowerSpec(Protocol):
    """A vision tower's description: a frozen dataclass with all that affects its arithmetic.

    `registry.load_tower` builds the tower from it.
    """

    @property
    def patch_size(self) -> int: ...

    @property
    def patches_per_token(self) -> int:
        """How many patches of one frame are merged into a token."""

    @property
    def max_picture_patches(self) -> int:
        """The most patches that one picture may have."""

    @property
    def is_bidirectional(self) -> bool:
        """Whether, in the decoder, a picture's tokens also attend to its later ones."""
        return False

    @property
    def deepstack_layers(self) -> int:
        """After so many of its first layers, the decoder adds more of the tower's features."""
        return 0

    def unsupported_features(self, device: DeviceName) -> dict[str, bool]:
        """Each feature that the kernels cannot run on this device, and whether it is used."""

    def weight_shapes(self) -> Shapes:
        """Its weights, by the names that `weight_mapping.hf_name` gives them."""
