"""The dispatcher's record of a request: the attempts that run it, and the crashes that it saw."""

from dataclasses import dataclass, field

from tandem.cluster.ingress.generation import Generation
from tandem.cluster.ingress.router import ActorLoad, Route

_SUSPECT_AFTER_CRASHES = 2
_GUILTY_AFTER_CRASHES = 2  # while it ran alone, since one may have been somebody's kill -9
_QUARANTINE_TOKENS = 8  # more than an actor can have generated and not sent when it crashed


@dataclass(eq=False)
class RequestState:
    """A request runs as one attempt, or as two while it migrates."""

    generation: Generation
    attempts: list["Attempt"] = field(default_factory=list)
    crashes: int = 0  # of actors that it was on, since it last left quarantine
    crashes_alone: int = 0  # of those, the ones in quarantine

    @property
    def is_suspect(self) -> bool:
        """It may be what crashes actors, so its next attempt starts in quarantine."""
        return self.crashes >= _SUSPECT_AFTER_CRASHES

    @property
    def has_just_become_suspect(self) -> bool:
        return self.crashes == _SUSPECT_AFTER_CRASHES

    @property
    def is_guilty(self) -> bool:
        return self.crashes_alone == _GUILTY_AFTER_CRASHES


@dataclass(eq=False)
class Attempt:
    """One submission of a request to a decode actor."""

    id: str
    state: RequestState
    decode: ActorLoad
    route: Route | None  # until its first token
    is_quarantined: bool = False
    generated: int = 0  # tokens

    def depends_on(self, actor: ActorLoad) -> bool:
        return actor is self.decode or (self.route is not None and actor is self.route.prefill)

    def record_crash(self) -> None:
        self.state.crashes += 1
        self.state.crashes_alone += self.is_quarantined

    def leave_quarantine_if_due(self) -> bool:
        """Clears the request of suspicion once it has run alone for long enough."""
        if self.generated < _QUARANTINE_TOKENS:
            return False
        self.is_quarantined, self.state.crashes, self.state.crashes_alone = False, 0, 0
        return True
