"""The LoRA adapters that a launch serves, as the controller tells the ingress replicas."""

from dataclasses import dataclass, field
from typing import Self

from tandem.core.hub import Location


@dataclass(frozen=True)
class LoadedAdapter:
    digest: str  # by which actors and requests know it
    location: Location


@dataclass(frozen=True)
class AdapterTable:
    version: int = 0
    by_name: dict[str, LoadedAdapter] = field(default_factory=dict)  # MODEL's own is named ""
    # Those that have lost their names, and that requests from before that version may still use.
    retired: tuple[tuple[int, LoadedAdapter], ...] = ()

    @property
    def held(self) -> dict[str, LoadedAdapter]:
        """What every actor must have, by digest."""
        adapters = (*(adapter for _, adapter in self.retired), *self.by_name.values())
        return {adapter.digest: adapter for adapter in adapters}

    @property
    def names(self) -> dict[str, str]:
        """By digest. Of several names for the same content, the last."""
        return {adapter.digest: name for name, adapter in self.by_name.items() if name}

    def with_name(self, name: str, adapter: LoadedAdapter | None) -> Self:
        by_name, version = dict(self.by_name), self.version + 1
        retired = [(version, by_name.pop(name))] if name in by_name else []
        by_name |= {name: adapter} if adapter else {}
        return type(self)(version, by_name, (*self.retired, *retired))
