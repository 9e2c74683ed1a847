"""Between roles: how many actors each should have."""

import math
from dataclasses import dataclass, field, replace

from tandem.cluster.common.messages import ROLES
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.role_load import RoleLoads
from tandem.core.messages import OTHER_ROLE, RoleName

_SMOOTHING_SECONDS = 2.0  # of the loads, and doubled by each swing
_MOST_SWINGS = 6
_SWING_SECONDS = 120.0  # a trade that is undone sooner, the smoothing's lag aside, was a swing
_STEADY_SECONDS = 900.0  # with no trade, after which a swing is forgotten
_REST_SECONDS = 1.0  # after a change, for the loads to show it
_CALM_SECONDS = 60.0  # before an actor is given up
_OVERFULL, _HIGH, _AIM, _LOW = 1.2, 0.8, 0.7, 0.5  # load for each actor
_MARGIN = 0.8  # a role gives an actor only if it stays this much calmer than the other was
_BEARABLE = 0.9  # and never goes above this, since one queue is no better than another


@dataclass(frozen=True)
class Oscillations:
    """How bursty a few actors' load is shows only when one of them goes back and forth."""

    count: int = 0
    at: float = -math.inf  # of the last trade, or of the last swing forgotten
    run: int = 0  # actors that have gone to prefill in a row; below 0, to decode

    @property
    def smoothing_seconds(self) -> float:
        return _SMOOTHING_SECONDS * 2**self.count

    def after(self, traded: int, now: float) -> "Oscillations":
        if not traded:
            is_old = now - self.at > _STEADY_SECONDS
            return Oscillations(max(self.count - 1, 0), now) if is_old else self
        run = traded + (self.run if self.run * traded > 0 else 0)
        if abs(run) > 1:  # the load has really shifted
            return Oscillations(0, now, run)
        is_swing = run == -self.run and now - self.at < _SWING_SECONDS + 8 * self.smoothing_seconds
        return Oscillations(min(self.count + is_swing, _MOST_SWINGS), now, run)


@dataclass(frozen=True)
class AutoscalerState:
    wanted: dict[RoleName, int]
    swings: Oscillations = Oscillations()
    changed: float = -math.inf
    calm_since: dict[RoleName, float] = field(default_factory=dict)


def autoscale(bounds: ScalingBounds, sizes: AutoscalerState, loads: RoleLoads) -> AutoscalerState:
    wanted, load, now = dict(sizes.wanted), loads.mean, loads.at
    calm_since = {
        role: sizes.calm_since.get(role, now)
        for role in ROLES
        if load[role] <= _LOW * (wanted[role] - 1)
    }
    if now - sizes.changed >= _REST_SECONDS:
        for role in sorted(ROLES, key=lambda role: -load[role] / max(wanted[role], 1)):
            if load[role] > _HIGH * wanted[role]:
                _grow(bounds, wanted, loads, role)
            elif now - calm_since.get(role, now) >= _CALM_SECONDS:
                _shrink(bounds, wanted, load[role], role)
    to_prefill, to_decode = (wanted[role] - sizes.wanted[role] for role in ("prefill", "decode"))
    swings = sizes.swings.after(to_prefill if to_prefill * to_decode < 0 else 0, now)
    if wanted == sizes.wanted:
        return replace(sizes, swings=swings, calm_since=calm_since)
    return AutoscalerState(wanted, swings, now)


def _grow(
    bounds: ScalingBounds, wanted: dict[RoleName, int], loads: RoleLoads, role: RoleName
) -> None:
    """The other role keeps what its recent bursts have needed, unless this one is overfull."""
    other, load = OTHER_ROLE[role], loads.mean[role]
    need = (loads.mean if load > _OVERFULL * wanted[role] else loads.peak)[other]
    while wanted[role] < min(load / _AIM, bounds.most[role]):
        can_give = bounds.may_switch_roles and wanted[other] > bounds.min_by_role[other]
        after = need / (wanted[other] - 1) if can_give else math.inf
        is_full = sum(wanted.values()) >= bounds.max_total
        if after < _LOW or (is_full and after < min(_MARGIN * load / wanted[role], _BEARABLE)):
            wanted[other] -= 1
        elif is_full:
            return
        wanted[role] += 1


def _shrink(
    bounds: ScalingBounds, wanted: dict[RoleName, int], load: float, role: RoleName
) -> None:
    spare = min(math.ceil(wanted[role] / 4), sum(wanted.values()) - bounds.min_total)
    fewest = max(math.ceil(load / _LOW), bounds.min_by_role[role], wanted[role] - spare)
    wanted[role] = min(wanted[role], fewest)
