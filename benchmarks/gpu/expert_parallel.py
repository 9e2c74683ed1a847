"""Times the layers of one rank of an expert-parallel layout, against its roofline.

python -m benchmarks.gpu.expert_parallel ernie-300b --data-parallel-size 8 --quantization fp8

No other GPU takes part: copies within this one stand in for the collectives.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.common.models import model_folder, shape_file
from benchmarks.gpu.one_rank import DENSE_LAYERS, EXPERT_LAYERS, OneRank
from benchmarks.gpu.roofline import measure_ceilings
from tandem.commands.plan.roofline import Roofline
from tandem.core.config import EngineConfig
from tandem.engine.engine_spec import EngineSpec
from tandem.engine.spec_resolution import prepare_spec
from tandem.models.quantization.rounding import ROUNDED_FORMATS

_FIRST_EXPERT_LAYER = ("first_k_dense_replace", "moe_layer_start_index")


@dataclass(frozen=True)
class Ceilings:
    bandwidth: float  # bytes/s
    flops: float  # in bfloat16
    fp8_flops: float

    @classmethod
    def measure(cls) -> "Ceilings":
        import torch

        bandwidth, flops = measure_ceilings()
        if torch.cuda.get_device_capability() < (8, 9):
            return cls(bandwidth, flops, flops)
        a, b = torch.randn(2, 8192, 8192, device="cuda").to(torch.float8_e4m3fn)
        one, rate = torch.ones((), device="cuda"), 0.0
        for repeats in (1, 1000):
            start = time.perf_counter()
            for _ in range(repeats):
                torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)
            torch.cuda.synchronize()
            rate = repeats * 2 * 8192**3 / (time.perf_counter() - start)
        return cls(bandwidth, flops, rate)


def decode_roofline(
    spec: EngineSpec, groups: int, rows: int, context: int, ceilings: Ceilings
) -> float:
    """Seconds for an expert layer. Its other matrices, its experts and its attention each take as
    long as their bytes or as their arithmetic, whichever is longer. Activations are free."""
    whole, config = spec.architecture, spec.config
    assert whole.experts
    one_layer = whole.config.model_copy(update={"num_hidden_layers": 1})
    layer = replace(whole, config=one_layer, experts=replace(whole.experts, layers=(0,)))
    roofline, seconds = Roofline.of(layer, config.quantization, config.kv_cache_dtype), 0.0
    for each in roofline.matrices:
        # A rank has a share of the experts, for the tokens of all groups: the work of its own rows.
        read = each.bytes_read(groups * rows) / (groups if each.are_experts else 1)
        flops = ceilings.fp8_flops if each.element == "fp8" else ceilings.flops
        seconds += max(read / ceilings.bandwidth, 2 * each.parameters * rows / flops)
    [attention] = roofline.attention
    per_key = attention.token_bytes / ceilings.bandwidth, attention.pair_flops / ceilings.flops
    return seconds + rows * attention.keys(context) * max(per_key)


@contextmanager
def few_layers(shape: dict[str, Any], **settings: Any) -> Iterator[EngineSpec]:
    first = {key: DENSE_LAYERS for key in _FIRST_EXPERT_LAYER if key in shape}
    if not first:
        raise SystemExit(f"the shape needs one of {', '.join(_FIRST_EXPERT_LAYER)}")
    with model_folder(
        shape | first | {"num_hidden_layers": DENSE_LAYERS + EXPERT_LAYERS}
    ) as folder:
        yield prepare_spec(EngineConfig(model=folder, load_format="dummy", **settings))


def report(spec: EngineSpec, options: argparse.Namespace, ceilings: Ceilings) -> None:
    groups, context = options.data_parallel_size, options.context
    assert spec.architecture.experts
    if groups < 2 or spec.architecture.experts.count % groups:
        raise SystemExit("--data-parallel-size must be 2 or more, and divide the experts")
    tokens = max(max(options.rows) * context, max(options.prompts) * options.prompt_length)
    rank = OneRank(spec, groups, tokens)
    print("| step | expert layer, µs | share | without the copies | share | dense layer | head |")
    print("| --- " * 7 + "|")

    def print_row(name: str, roofline: float | None) -> None:
        copying = 2 * rank.count_copied_bytes() / ceilings.bandwidth
        cells = [name]
        for copies in (True, False):
            seconds = rank.time_expert_layer(copies)
            share = f"{(roofline + copies * copying) / seconds:.2f}" if roofline else ""
            cells += [f"{1e6 * seconds:,.0f}", share]
        cells += [
            f"{1e6 * seconds:,.0f}" for seconds in (rank.time_dense_layer(), rank.time_head())
        ]
        print(f"| {' | '.join(cells)} |", flush=True)

    for rows in options.rows:
        rank.prepare_decode(rows, context)
        print_row(f"{rows} rows", decode_roofline(spec, groups, rows, context, ceilings))
    for prompts in options.prompts:
        rank.prepare_prompts(prompts, options.prompt_length)
        print_row(f"{prompts} x {options.prompt_length:,} prompt tokens", None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=shape_file)
    parser.add_argument("--data-parallel-size", type=int, default=8)
    parser.add_argument("--quantization", choices=ROUNDED_FORMATS)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "int8", "fp8"], default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[128], help="of decode steps")
    parser.add_argument("--context", type=int, default=2248, help="of each of those rows")
    parser.add_argument("--prompts", type=int, nargs="+", default=[2], help="of prompt steps")
    parser.add_argument("--prompt-length", type=int, default=2048)
    options = parser.parse_args()
    ceilings = Ceilings.measure()
    rates = f"{ceilings.flops / 1e12:,.0f} TFLOP/s, {ceilings.fp8_flops / 1e12:,.0f} in FP8"
    print(f"{ceilings.bandwidth / 1e12:.2f} TB/s, {rates}\n")
    with few_layers(
        json.loads(options.shape.read_text()),
        device="cuda",
        tensor_library="torch",
        quantization=options.quantization,
        kv_cache_dtype=options.kv_cache_dtype,
        max_num_seqs=max(*options.rows, *options.prompts),
        max_model_len=max(options.context, options.prompt_length) + 1,
        max_num_batched_tokens=max(options.context, max(options.prompts) * options.prompt_length),
    ) as spec:
        report(spec, options, ceilings)


if __name__ == "__main__":
    main()
