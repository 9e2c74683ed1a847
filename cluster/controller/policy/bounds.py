"""The limits within which the controller may scale each role."""

from dataclasses import dataclass

from tandem.core.config import ServeConfig
from tandem.core.messages import RoleName


@dataclass(frozen=True)
class ScalingBounds:
    launch: dict[RoleName, int]
    min_by_role: dict[RoleName, int]
    max_by_role: dict[RoleName, int]
    min_total: int
    max_total: int
    rebalance: bool  # without it, actors are only replaced
    may_switch_roles: bool = True  # only if both roles' actors have the same number of ranks

    @classmethod
    def of(cls, config: ServeConfig) -> "ScalingBounds":
        max_total = config.max_actors or config.prefill + config.decode
        has_prefill = config.prefill > 0
        return cls(
            launch={"prefill": config.prefill, "decode": config.decode},
            min_by_role={"prefill": config.min_prefill * has_prefill, "decode": config.min_decode},
            max_by_role={
                "prefill": (config.max_prefill or max_total) * has_prefill,
                "decode": config.max_decode or max_total,
            },
            min_total=config.min_actors or config.prefill + config.decode,
            max_total=max_total,
            rebalance=config.rebalance,
            may_switch_roles=config.ranks["prefill"] == config.ranks["decode"],
        )
