"""What a policy is given, and what it answers."""

from dataclasses import dataclass

from tandem.core.config import ServeConfig
from tandem.core.messages import RoleName


@dataclass(frozen=True)
class ScalingBounds:
    launch: dict[RoleName, int]
    min_by_role: dict[RoleName, int]
    most: dict[RoleName, int]
    min_total: int
    max_total: int
    rebalance: bool  # without it, actors are only replaced
    may_switch_roles: bool = True  # one role's actor for the other's, which needs as many ranks

    @classmethod
    def of(cls, config: ServeConfig) -> "ScalingBounds":
        most = config.max_actors or config.prefill + config.decode
        split = config.prefill > 0
        return cls(
            launch={"prefill": config.prefill, "decode": config.decode},
            min_by_role={"prefill": config.min_prefill * split, "decode": config.min_decode},
            most={
                "prefill": (config.max_prefill or most) * split,
                "decode": config.max_decode or most,
            },
            min_total=config.min_actors or config.prefill + config.decode,
            max_total=most,
            rebalance=config.rebalance,
            may_switch_roles=config.ranks["prefill"] == config.ranks["decode"],
        )
