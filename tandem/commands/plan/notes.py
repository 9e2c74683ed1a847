"""What a plan's estimates rest on, and what its command still needs."""

from collections.abc import Iterator

from tandem.commands.plan.expert_load import ExpertLoad
from tandem.commands.plan.fit import Fit
from tandem.commands.plan.layouts import Layout
from tandem.commands.plan.machines import COLLECTIVE_US, Machines
from tandem.core.model_config import text_settings
from tandem.core.model_files import read_config
from tandem.engine.engine_spec import EngineSpec
from tandem.models.loader.eagle3_weights import head_files


def notes_on(best: Layout, fits: list[Fit], spec: EngineSpec, machines: Machines) -> Iterator[str]:
    roles = [role.parallel for role in (best.prefill_layout, best) if role]
    yield "Speeds are simulated. Tandem has been measured only on one H100 and on one H200."
    if not machines.gpu.is_measured:
        yield f"It has never run on the {machines.gpu.name}, whose figures are from its data sheet."
    if machines.gpus > 1:
        yield _link_note(machines)
    for parallel in dict.fromkeys(each for each in roles if each.expert):
        skew = ExpertLoad.of(spec.architecture.experts, parallel).skew
        placed = ", once the copies are placed from counts" * bool(parallel.redundant_experts)
        yield (
            f"At {parallel}, the busiest rank's experts are assumed to get {skew:.2f} times the "
            f"mean rank's tokens{placed}."
        )
    if any(parallel.data > 1 for parallel in roles):
        yield "Attention groups step together, so each step counts as long as the slowest group's."
    if best.prefill and machines.nodes > 1:
        yield "Hand-offs count as free. Between nodes that takes --kv-transport mooncake-rdma."
    if best.has_unequal_roles:
        yield "With unequal layouts, actors cannot switch roles and output is not reproducible."
    if not best.estimate.requests_per_second:
        yield "No layout meets the limits, so the command is for the highest throughput."
    longest = min(f.memory.longest_request for f in fits if f.memory and f.parallel in roles)
    if longest < spec.limits.max_length:
        yield (
            f"The KV pool limits a request to {longest:,} of the model's "
            f"{spec.limits.max_length:,} positions."
        )
    yield from _setting_notes(spec)
    if best.gpus < machines.gpus:
        yield f"The actors take {best.gpus:,} of the {machines.gpus:,} GPUs."
    if machines.nodes > 1:
        yield f"Start Ray on the {machines.nodes} nodes first; see docs/deploy.md."


def _link_note(machines: Machines) -> str:
    note = (
        "It has never run on several GPUs, so their links are assumed: "
        f"{machines.gpu.link_gb_per_second:g} GB/s and {COLLECTIVE_US} us a collective in a node"
    )
    if machines.nodes > 1:
        note += (
            f"; between nodes {machines.network_gbits:g} Gbit/s a GPU, and "
            f"{machines.network_latency_us:g} us for each further node"
        )
    return f"{note}."


def _setting_notes(spec: EngineSpec) -> Iterator[str]:
    if spec.config.deterministic:
        yield "--deterministic counts in the memory and the collectives, but not in the kernels."
    if spec.config.speculative:
        yield "Speculation counts in the memory, but not in the speed, which depends on the text."
    if spec.eagle3_folder and not head_files(spec.eagle3_folder):
        yield (
            "The EAGLE-3 head is counted from its config.json. Its weights may add an embedding of "
            "its own; download them to count that."
        )
    if spec.config.speculative == "mtp":
        yield _head_note(spec)
    if spec.architecture.tower:
        yield "The vision tower counts in the memory, but the speed is for text."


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
