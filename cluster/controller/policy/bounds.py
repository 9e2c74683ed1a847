"""What a policy is given, and what it answers."""

from dataclasses import dataclass
from typing import Literal, get_args

from tandem.core.config import ServeConfig
from tandem.core.messages import OTHER_ROLE, ActorInfo, RoleName, Status

Kind = Literal["start", "stop", "drain", "switch", "move", "watermark"]
KINDS: tuple[Kind, ...] = get_args(Kind)
ROLES: tuple[RoleName, ...] = ("decode", "prefill")


@dataclass(frozen=True)
class Seen:
    """An actor that has loaded the model."""

    info: ActorInfo
    status: Status

    @property
    def id(self) -> str:
        return self.info.endpoint.id

    @property
    def usage(self) -> float:
        """The share of its blocks that is taken, or of its rows if that is more."""
        report = self.status.report
        return max(report.blocks.used / report.blocks.total, report.running / self.info.max_rows)

    @property
    def counts_as(self) -> RoleName | None:
        role = self.status.role
        return {"serving": role, "switching": OTHER_ROLE[role]}.get(self.status.state)

    def serves(self, role: RoleName) -> bool:
        return (self.status.role, self.status.state) == (role, "serving")


@dataclass(frozen=True)
class Held:
    """What ingress replicas keep back from the prefill actors; see cluster/ingress/request_queue.py."""

    requests: int = 0
    tokens: int = 0

    def __add__(self, other: "Held") -> "Held":
        return Held(self.requests + other.requests, self.tokens + other.tokens)


@dataclass(frozen=True)
class Decision:
    kind: Kind
    actor: str  # empty for a start
    reason: str
    message: object = None  # for the actor; for a start, the role

    def __str__(self) -> str:
        return f"{self.kind} {self.actor or self.message}: {self.reason}"


@dataclass(frozen=True)
class Bounds:
    launch: dict[RoleName, int]
    fewest: dict[RoleName, int]
    most: dict[RoleName, int]
    fewest_in_all: int
    most_in_all: int
    rebalance: bool  # without it, actors are only replaced
    may_trade: bool = True  # one role's actor for the other's, which needs as many ranks

    @classmethod
    def of(cls, config: ServeConfig) -> "Bounds":
        most = config.max_actors or config.prefill + config.decode
        split = config.prefill > 0
        return cls(
            launch={"prefill": config.prefill, "decode": config.decode},
            fewest={"prefill": config.min_prefill * split, "decode": config.min_decode},
            most={
                "prefill": (config.max_prefill or most) * split,
                "decode": config.max_decode or most,
            },
            fewest_in_all=config.min_actors or config.prefill + config.decode,
            most_in_all=most,
            rebalance=config.rebalance,
            may_trade=config.ranks["prefill"] == config.ranks["decode"],
        )
