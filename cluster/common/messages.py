"""Whether the cluster is awake and on which weights, and what each ingress replica knows of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

PhaseName = Literal["awake", "falling_asleep", "asleep", "waking_up"]


@dataclass(frozen=True)
class Origin:
    """Where a /wake_up found its weights."""

    name: str  # as the caller gave it
    source: str  # this and the next as in a Blueprint
    fetched: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Phase:
    launch: str  # the prefix of the actors' names
    name: PhaseName = "awake"
    version: int = 0  # of the weights: the wake-ups that have worked
    origin: Origin | None = None  # None for the model of the launch
    digest: str | None = None  # of the weights that every actor must have, once one has loaded
    pool_tokens: int | None = None  # for a replica that starts while there is no actor to ask

    @property
    def has_actors(self) -> bool:
        """Those that requests may run on."""
        return self.name in ("awake", "falling_asleep")


@dataclass(frozen=True)
class Presence:
    """An ingress replica's report to the controller."""

    id: str
    phase: Phase | None  # the last that it heard of
    requests: int  # that still need an actor
    is_linked: bool  # to every actor that it heard of

    def knows(self, phase: Phase) -> bool:
        own = self.phase
        return own is not None and (own.name, own.version) == (phase.name, phase.version)
