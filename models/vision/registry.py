"""Builds a vision tower from its spec. A new tower is listed here."""

from collections.abc import Callable
from typing import Any

from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.specs.tower import TowerSpec
from tandem.models.vision.ernie import ErnieTower, ErnieTowerSpec
from tandem.models.vision.gemma3 import Gemma3Tower, Gemma3TowerSpec
from tandem.models.vision.gemma4 import Gemma4Tower, Gemma4TowerSpec
from tandem.models.vision.gemma4_unified import UnifiedTower, UnifiedTowerSpec
from tandem.models.vision.idefics3 import Idefics3Tower, Idefics3TowerSpec
from tandem.models.vision.qwen3_vl import Qwen3VLTower, Qwen3VLTowerSpec
from tandem.models.vision.tower import VisionTower

_TOWERS: dict[type[TowerSpec], Callable[[LayerLoader, Any, int], VisionTower]] = {
    ErnieTowerSpec: ErnieTower,
    Gemma3TowerSpec: Gemma3Tower,
    Gemma4TowerSpec: Gemma4Tower,
    Idefics3TowerSpec: Idefics3Tower,
    Qwen3VLTowerSpec: Qwen3VLTower,
    UnifiedTowerSpec: UnifiedTower,
}


def load_tower(loader: LayerLoader, spec: TowerSpec, max_patches: int) -> VisionTower:
    """Builds the vision tower for `spec`, with buffers for `max_patches` patches at a time."""
    return _TOWERS[type(spec)](loader, spec, max_patches)
