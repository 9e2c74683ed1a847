"""Makes the plan. Its fields are those of `tandem plan --json`."""

from dataclasses import dataclass, field, replace

from tandem.commands.plan.actor_estimate import ActorEstimate
from tandem.commands.plan.fit import Fit, FitSearch
from tandem.commands.plan.flags import DEFAULT_TARGETS, PlanFlags
from tandem.commands.plan.layouts import (
    Layout,
    ParallelSettings,
    balanced_split,
    best_layout,
    colocated,
    search_layouts,
    settings_of,
    split,
)
from tandem.commands.plan.machines import Machines
from tandem.commands.plan.model_source import for_both_roles, open_model
from tandem.commands.plan.notes import notes_on
from tandem.commands.plan.remedies import remedies_for_any_layout, remedies_for_given_layout
from tandem.commands.plan.serve_command import layout_settings, serve_command
from tandem.commands.plan.simulator.experiment import Limits
from tandem.commands.plan.simulator.workload import Turn
from tandem.core.config import ServeConfig
from tandem.core.errors import TandemError
from tandem.core.parallel import ParallelConfig
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.spec_resolution import model_positions

_ACTOR_COUNTS = {"prefill", "decode"}
_LAYOUT_SETTINGS = {*_ACTOR_COUNTS, *for_both_roles(ParallelConfig())}


@dataclass(frozen=True)
class RankSize:
    """Of each GPU, in one layout."""

    weight_bytes: int
    buffer_bytes: int
    kv_pool_bytes: int
    request_kv_bytes: int  # of a request with the given lengths, at its end
    kv_tokens: int  # that the pool holds, in such requests
    longest_request: int


@dataclass(frozen=True)
class Size(ParallelSettings):
    problem: str | None  # None if it fits
    rank: RankSize | None  # None if the model cannot be divided so


@dataclass(frozen=True)
class Plan:
    model: str
    gpu: str
    gpus: int
    gpus_per_node: int
    network_gbits: float
    network_latency_us: float
    input_tokens: int
    output_tokens: int
    target_ttft_ms: float
    target_itl_ms: float
    served: bool = False
    fits: bool = False
    reason: str | None = None  # if it is not served, or does not fit
    sizes: list[Size] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)
    best: Layout | None = None
    command: str | None = None
    remedies: list[str] = field(default_factory=list)  # flags of which any one makes it fit
    notes: list[str] = field(default_factory=list)


def make_plan(flags: PlanFlags) -> Plan:
    """Raises for bad input. A model that is not served or does not fit is a result."""
    given = flags.checked_config()
    with open_model(given) as source:
        try:
            spec = source.resolve()
        except TandemError:
            if reason := source.refusal():
                return replace(_empty_plan(flags, given, flags.machines()), reason=reason)
            raise
        _check_length(flags.request_tokens, spec)
        config = spec.config
        assert isinstance(config, ServeConfig)
        machines = flags.machines(sum(each.ranks * actors for each, actors in _roles(config)))
        search = FitSearch(source, spec, machines, config.max_model_len or flags.request_tokens)
        choose = _evaluate if config.model_fields_set & _LAYOUT_SETTINGS else _search
        plan, fits = choose(_empty_plan(flags, given, machines), config, search)
        if not plan.layouts:
            return plan
        best = best_layout(plan.layouts)
        command = serve_command(flags.model, _serve_settings(flags, config, machines, best))
        notes = list(notes_on(best, fits, spec, machines))
        return replace(plan, fits=True, best=best, command=command, notes=notes)


def _empty_plan(flags: PlanFlags, config: ServeConfig, machines: Machines) -> Plan:
    hardware = machines.gpu.name, machines.gpus, machines.per_node
    network = machines.network_gbits, machines.network_latency_us
    lengths = flags.input_tokens, flags.output_tokens
    ttft, itl = (getattr(config, name) or default for name, default in DEFAULT_TARGETS.items())
    return Plan(flags.model or config.model, *hardware, *network, *lengths, ttft, itl)


def _check_length(tokens: int, spec: EngineSpec) -> None:
    start = f"--input-tokens and --output-tokens add up to {tokens:,}, but the model"
    if tokens > (positions := model_positions(spec.architecture)):
        raise TandemError(f"{start} has {positions:,} positions; lower them")
    if tokens > (default := spec.limits.max_length):
        raise TandemError(
            f"{start} takes {default:,} by default; lower them, or give a --max-model-len of up "
            f"to {positions:,}"
        )


def _roles(config: ServeConfig) -> list[tuple[ParallelConfig, int]]:
    """The layouts with their actors, the decode role last. Without numbers, the fewest."""
    prefill, decode = config.layouts["prefill"], config.layouts["decode"]
    if config.prefill and (config.model_fields_set & _ACTOR_COUNTS or prefill != decode):
        return [(prefill, config.prefill), (decode, config.decode)]
    return [(decode, config.decode)]


def _search(plan: Plan, config: ServeConfig, search: FitSearch) -> tuple[Plan, list[Fit]]:
    """Chooses among all layouts."""
    fits, tokens = search.fits(), plan.input_tokens + plan.output_tokens
    if not (loaded := [fit for fit in fits if fit.memory]):  # refused as its layers were built
        return replace(plan, reason=fits[0].problem), fits
    plan = replace(plan, served=True, sizes=[_size(fit, tokens) for fit in fits])
    if actors := [_estimate(plan, fit, search.machines) for fit in fits if not fit.problem]:
        layouts = search_layouts(actors, search.machines, may_differ=config.min_prefill > 0)
        return replace(plan, layouts=layouts), fits
    largest = max(loaded, key=lambda fit: fit.parallel.ranks)
    remedies = list(remedies_for_any_layout(search, largest, tokens))
    reason = f"at {largest.parallel}, {largest.problem}"
    return replace(plan, reason=reason, remedies=remedies), fits


def _evaluate(plan: Plan, config: ServeConfig, search: FitSearch) -> tuple[Plan, list[Fit]]:
    """Takes the layouts that were given, and chooses only numbers of actors that were not."""
    machines, tokens = search.machines, plan.input_tokens + plan.output_tokens
    by_layout = {parallel: search.fit(parallel) for parallel in dict(_roles(config))}
    fits, roles = [*by_layout.values()], [(by_layout[each], n) for each, n in _roles(config)]
    plan = replace(plan, served=True, sizes=[_size(fit, tokens) for fit in fits])
    if reason := _shortage(search, roles):
        remedies = list(remedies_for_given_layout(search, roles, tokens))
        return replace(plan, reason=reason, remedies=remedies), fits
    actors = [_estimate(plan, fit, machines) for fit in fits]
    if len(roles) == 1 and config.model_fields_set & _ACTOR_COUNTS:
        layouts = [colocated(actors[0], config.decode)]
    elif config.model_fields_set & _ACTOR_COUNTS:
        layouts = [split(actors[0], config.prefill, actors[-1], config.decode)]
    elif len(actors) == 1:
        layouts = search_layouts(actors, machines, may_differ=False)
    else:
        layouts = [*filter(None, [balanced_split(actors[0], actors[1], machines)])]
    return replace(plan, layouts=layouts), fits


def _shortage(search: FitSearch, roles: list[tuple[Fit, int]]) -> str | None:
    if not search.holds(roles):
        actors = " and ".join(f"{count:,} x ({fit.parallel})" for fit, count in roles)
        ranks, machines = sum(fit.parallel.ranks * count for fit, count in roles), search.machines
        if ranks > machines.gpus:
            return f"{actors} take {ranks:,} GPUs, but there are {machines.gpus:,}"
        return f"{actors} cannot be packed onto nodes of {machines.per_node} GPUs"
    return next((f"at {fit.parallel}, {fit.problem}" for fit, _ in roles if fit.problem), None)


def _estimate(plan: Plan, fit: Fit, machines: Machines) -> ActorEstimate:
    limits = Limits(plan.target_ttft_ms / 1e3, plan.target_itl_ms / 1e3)
    return ActorEstimate(fit, machines, Turn(plan.input_tokens, plan.output_tokens), limits)


def _size(fit: Fit, tokens: int) -> Size:
    rank = None
    if memory := fit.memory:
        held = memory.request_bytes(tokens), memory.tokens_held(tokens), memory.longest_request
        rank = RankSize(memory.weights, memory.buffers, memory.pool_bytes, *held)
    return Size(**settings_of(fit.parallel), problem=fit.problem, rank=rank)


def _serve_settings(
    flags: PlanFlags, config: ServeConfig, machines: Machines, best: Layout
) -> dict[str, object]:
    """What was chosen, and then what was given."""
    settings: dict[str, object] = {"config": flags.config} if flags.config else {}
    if not config.model_fields_set & _LAYOUT_SETTINGS:
        settings |= layout_settings(best.parallel, ParallelConfig())
        if best.prefill_layout and (own := best.prefill_layout.parallel) != best.parallel:
            settings |= layout_settings(own, best.parallel, "prefill_")
    if not config.model_fields_set & _ACTOR_COUNTS:
        settings |= {"prefill": best.prefill, "decode": best.decode}
    settings |= {name: ms for name, ms in DEFAULT_TARGETS.items() if not getattr(config, name)}
    settings |= flags.serve_settings()
    return settings | ({"address": "auto"} if machines.nodes > 1 and not config.address else {})
