"""NEEDS A DOCSTRING."""

from dataclasses import dataclass, field

from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.router import ActorLoad, Route


@dataclass(eq=False)
class RequestState:
    generation: Generation
    attempts: list["Attempt"] = field(default_factory=list)
    crashes: int = 0  # that it was present at, since it last passed a trial
    crashes_alone: int = 0  # of those


@dataclass(eq=False)
class Attempt:
    id: str
    state: RequestState
    decode: ActorLoad
    route: Route | None  # until its first token
    is_quarantined: bool = False
    made: int = 0
