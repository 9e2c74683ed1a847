"""How many actors each role should have, and when one should switch roles."""

import math
from dataclasses import dataclass, field, replace

from tandem.cluster.common.messages import ROLES
from tandem.cluster.controller.policy.bounds import ScalingBounds
from tandem.cluster.controller.policy.role_load import RoleLoads
from tandem.core.messages import OTHER_ROLE, RoleName

_SMOOTHING_SECONDS = 2.0  # of the loads, and doubled by each oscillation
_MAX_OSCILLATIONS = 6
_OSCILLATION_SECONDS = 120.0  # a role switch that is undone sooner, the smoothing's lag aside
_STEADY_SECONDS = 900.0  # with no role switch, after which an oscillation is forgotten
_COOLDOWN_SECONDS = 1.0  # after a change, for the loads to show it
_SCALE_DOWN_SECONDS = 60.0  # of low load, before an actor is stopped
_OVERLOADED, _HIGH, _TARGET, _LOW = 1.2, 0.8, 0.7, 0.5  # load for each actor
_MARGIN = 0.8  # a role gives an actor only if it stays this much less loaded than the other was
_MAX_DONOR_LOAD = 0.9  # and never goes above this, since one queue is no better than another


@dataclass(frozen=True)
class Oscillations:
    """Counts actors that switched roles and back, which shows how bursty the load is."""

    count: int = 0
    at: float = -math.inf  # of the last role switch, or of the last oscillation forgotten
    run: int = 0  # actors that have gone to prefill in a row; below 0, to decode

    @property
    def smoothing_seconds(self) -> float:
        return _SMOOTHING_SECONDS * 2**self.count

    def after(self, switched: int, now: float) -> "Oscillations":
        if not switched:
            is_old = now - self.at > _STEADY_SECONDS
            return Oscillations(max(self.count - 1, 0), now) if is_old else self
        run = switched + (self.run if self.run * switched > 0 else 0)
        if abs(run) > 1:  # the load has really shifted
            return Oscillations(0, now, run)
        is_oscillation = (
            run == -self.run and now - self.at < _OSCILLATION_SECONDS + 8 * self.smoothing_seconds
        )
        return Oscillations(min(self.count + is_oscillation, _MAX_OSCILLATIONS), now, run)


@dataclass(frozen=True)
class AutoscalerState:
    wanted: dict[RoleName, int]
    oscillations: Oscillations = Oscillations()
    changed_at: float = -math.inf
    low_since: dict[RoleName, float] = field(default_factory=dict)


def autoscale(bounds: ScalingBounds, state: AutoscalerState, loads: RoleLoads) -> AutoscalerState:
    wanted, load, now = dict(state.wanted), loads.mean, loads.at
    low_since = {
        role: state.low_since.get(role, now)
        for role in ROLES
        if load[role] <= _LOW * (wanted[role] - 1)
    }
    if now - state.changed_at >= _COOLDOWN_SECONDS:
        for role in sorted(ROLES, key=lambda role: -load[role] / max(wanted[role], 1)):
            if load[role] > _HIGH * wanted[role]:
                _grow(bounds, wanted, loads, role)
            elif now - low_since.get(role, now) >= _SCALE_DOWN_SECONDS:
                _shrink(bounds, wanted, load[role], role)
    to_prefill, to_decode = (wanted[role] - state.wanted[role] for role in ("prefill", "decode"))
    oscillations = state.oscillations.after(to_prefill if to_prefill * to_decode < 0 else 0, now)
    if wanted == state.wanted:
        return replace(state, oscillations=oscillations, low_since=low_since)
    return AutoscalerState(wanted, oscillations, now)


def _grow(
    bounds: ScalingBounds, wanted: dict[RoleName, int], loads: RoleLoads, role: RoleName
) -> None:
    """The other role keeps what its recent bursts have needed, unless this one is overloaded."""
    other, load = OTHER_ROLE[role], loads.mean[role]
    need = (loads.mean if load > _OVERLOADED * wanted[role] else loads.peak)[other]
    while wanted[role] < min(load / _TARGET, bounds.max_by_role[role]):
        can_give = bounds.may_switch_roles and wanted[other] > bounds.min_by_role[other]
        after = need / (wanted[other] - 1) if can_give else math.inf
        is_full = sum(wanted.values()) >= bounds.max_total
        if after < _LOW or (
            is_full and after < min(_MARGIN * load / wanted[role], _MAX_DONOR_LOAD)
        ):
            wanted[other] -= 1
        elif is_full:
            return
        wanted[role] += 1


def _shrink(
    bounds: ScalingBounds, wanted: dict[RoleName, int], load: float, role: RoleName
) -> None:
    spare = min(math.ceil(wanted[role] / 4), sum(wanted.values()) - bounds.min_total)
    floor = max(math.ceil(load / _LOW), bounds.min_by_role[role], wanted[role] - spare)
    wanted[role] = min(wanted[role], floor)
