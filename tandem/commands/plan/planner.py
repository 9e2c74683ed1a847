"""Makes the plan. Its fields are those of `tandem plan --json`."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tandem.commands.plan.fit import Fit, FitSearch, Machines
from tandem.commands.plan.flags import PlanFlags
from tandem.commands.plan.gpus import find_gpu
from tandem.commands.plan.layouts import Layout, best_layout, estimate_layouts
from tandem.commands.plan.model_source import is_file, open_model
from tandem.commands.plan.simulator.experiment import Limits
from tandem.commands.plan.simulator.workload import Turn
from tandem.core.errors import TandemError
from tandem.core.model_config import text_settings
from tandem.core.model_files import read_config
from tandem.engine.engine_spec import EngineSpec, model_positions

_ONE_NODE = "Tensor parallel cannot span nodes, so the model must fit the GPUs of one node."


@dataclass(frozen=True)
class RankSize:
    """Of each GPU, at one tensor-parallel size."""

    weight_bytes: int
    buffer_bytes: int
    kv_pool_bytes: int
    request_kv_bytes: int  # of a request with the given lengths, at its end
    kv_tokens: int  # that the pool holds, in such requests
    longest_request: int


@dataclass(frozen=True)
class Size:
    tensor_parallel_size: int
    problem: str | None  # None if it fits
    rank: RankSize | None  # None if the model cannot be divided so


@dataclass(frozen=True)
class Plan:
    model: str
    gpu: str
    gpus: int
    gpus_per_node: int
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
    config = flags.checked_config()
    machines = Machines(find_gpu(flags.gpu), flags.gpus, flags.gpus_per_node)
    load = flags.input_tokens, flags.output_tokens, flags.target_ttft_ms, flags.target_itl_ms
    plan = Plan(flags.model, machines.gpu.name, flags.gpus, flags.gpus_per_node, *load)
    with open_model(config) as source:
        try:
            spec = source.resolve()
        except TandemError:
            if reason := source.refusal():
                return replace(plan, reason=reason)
            raise
        _check_length(flags.request_tokens, spec)
        tokens = config.max_model_len or flags.request_tokens
        return _with_layouts(plan, flags, FitSearch(source, spec, machines, tokens))


def _check_length(tokens: int, spec: EngineSpec) -> None:
    start = f"--input-tokens and --output-tokens add up to {tokens:,}, but the model"
    if tokens > (positions := model_positions(spec.architecture)):
        raise TandemError(f"{start} has {positions:,} positions; lower them")
    if tokens > (default := spec.limits.max_length):
        raise TandemError(
            f"{start} takes {default:,} by default; lower them, or give a --max-model-len of up "
            f"to {positions:,}"
        )


def _with_layouts(plan: Plan, flags: PlanFlags, search: FitSearch) -> Plan:
    fits, machines = search.fits(), search.machines
    if not (loaded := [fit for fit in fits if fit.memory]):  # refused as its layers were built
        return replace(plan, reason=fits[0].problem)
    plan = replace(plan, served=True, sizes=[_size(fit, flags.request_tokens) for fit in fits])
    turn = Turn(flags.input_tokens, flags.output_tokens)
    limits = Limits(flags.target_ttft_ms / 1e3, flags.target_itl_ms / 1e3)
    layouts = [
        layout
        for fit in fits
        if fit.spec and fit.memory and not fit.problem
        for layout in estimate_layouts(fit.spec, fit.memory, machines, turn, limits)
    ]
    if not layouts:
        reason = f"at tensor-parallel size {loaded[-1].ranks}, {loaded[-1].problem}"
        remedies = list(search.remedies(loaded[-1], flags.request_tokens))
        more_gpus_help = any(remedy.startswith("--gpus ") for remedy in remedies)
        notes = [] if more_gpus_help and machines.nodes == 1 else [_ONE_NODE]
        return replace(plan, reason=reason, remedies=remedies, notes=notes)
    best = best_layout(layouts)
    command = _serve_command(flags, machines, best)
    plan = replace(plan, fits=True, layouts=layouts, best=best, command=command)
    return replace(plan, notes=list(_notes(plan, best, search.spec, machines)))


def _size(fit: Fit, tokens: int) -> Size:
    if not (memory := fit.memory):
        return Size(fit.ranks, fit.problem, None)
    held = memory.request_bytes(tokens), memory.tokens_held(tokens), memory.longest_request
    rank = RankSize(memory.weights, memory.buffers, memory.pool_bytes, *held)
    return Size(fit.ranks, fit.problem, rank)


def _serve_command(flags: PlanFlags, machines: Machines, layout: Layout) -> str:
    model, settings = flags.model, {}
    if is_file(model):
        model = str(Path(model).parent) if Path(model).name == "config.json" else "MODEL"
    if layout.tensor_parallel_size > 1:
        settings["tensor_parallel_size"] = layout.tensor_parallel_size
    given = settings | {"prefill": layout.prefill, "decode": layout.decode} | flags.serve_settings()
    given |= {"address": "auto"} if machines.nodes > 1 else {}
    words = ["tandem", "serve", f"./{model}" if model.startswith("-") else model]
    for name, value in given.items():
        words += [f"--{name.replace('_', '-')}", _as_text(value)]
    return shlex.join(words)


def _as_text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _head_note(spec: EngineSpec) -> str:
    settings = text_settings(read_config(spec.folder, spec.config.hf_overrides))
    if settings.get("num_nextn_predict_layers") == 0:
        return (
            "config.json has num_nextn_predict_layers 0, so the checkpoint has no MTP head. Add "
            "--mtp-weights to the command, or use --speculative ngram."
        )
    if spec.architecture.has_assistant:
        return (
            "Add --mtp-weights with the folder of this model's assistant. The memory here is for a "
            "head from train-mtp; an assistant has other weights, and adds no layer to the KV."
        )
    return "--speculative mtp needs a head in the checkpoint, or --mtp-weights."


def _notes(plan: Plan, best: Layout, spec: EngineSpec, machines: Machines) -> Iterator[str]:
    yield "Speeds are estimates. Tandem has been measured only on one H100 and on one H200."
    if not machines.gpu.is_measured:
        yield f"It has never run on the {machines.gpu.name}, whose figures are from its data sheet."
    if machines.gpus > 1:
        yield "It has never run on several GPUs, so the costs of their links are assumed."
    if not best.estimate.requests_per_second:
        yield "No layout meets the limits, so the command is for the highest throughput."
    [rank] = [s.rank for s in plan.sizes if s.tensor_parallel_size == best.tensor_parallel_size]
    if rank and rank.longest_request < spec.limits.max_length:
        yield (
            f"The KV pool limits a request to {rank.longest_request:,} of the model's "
            f"{spec.limits.max_length:,} positions."
        )
    if spec.config.speculative:
        yield "Speculation counts in the memory, but not in the speed, which depends on the text."
    if spec.head:
        yield _head_note(spec)
    if spec.architecture.tower:
        yield "The vision tower counts in the memory, but the speed is for text."
    if machines.nodes > 1:
        yield f"Start Ray on the {machines.nodes} nodes first; see docs/deploy.md."
