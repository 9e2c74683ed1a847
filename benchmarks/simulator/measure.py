"""Measures the simulator's step costs on one GPU, and records a real run to check it against.

python -m benchmarks.simulator.measure --out benchmarks/simulator/h100.json
"""

import argparse
import asyncio
import json
import random
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from benchmarks.common.http_client import Client, with_client
from benchmarks.common.models import LLAMA_8B, save_word_tokenizer
from benchmarks.common.server import start_server
from benchmarks.simulator.measurements import Measurements, Run, ServedRequest, Step
from benchmarks.simulator.traffic import CHAT, DOCUMENTS, WRITING, Arrival, arrivals
from tandem import SamplingParams
from tandem.core.config import DeviceName, EngineConfig
from tandem.core.request import RequestLimits
from tandem.engine.engine import Engine
from tandem.engine.engine_spec import prepare_spec
from tandem.engine.sequence import Sequence
from tandem.engine.setup import load_engine

PHASES = (WRITING, CHAT, DOCUMENTS)  # the longest answers first, so that the run ends soon
WARM_STEPS, DECODE_STEPS, CHUNK_STEPS = 2, 12, 5
# (rows, context, chunk, chunk_context)
POINTS = (
    *product((1, 8, 32, 64, 96, 128, 160, 192, 256), (128, 1024, 3072), (0,), (0,)),
    *product((0,), (0,), (64, 128, 256, 512, 1024, 2048, 4096, 8000), (0,)),
    *product((0,), (0,), (256, 512, 2048), (2048, 5120)),
    *product((32, 128, 224), (1024,), (128, 288, 1024, 3072), (0,)),
    *product((32, 96), (3072,), (416,), (2048,)),
)


def time_step(
    engine: Engine, vocab: int, rows: int, context: int, chunk: int, chunk_context: int
) -> Step:
    """Times equal steps back to back, so that the host's work overlaps as it does in service."""
    scheduler, limits = engine.scheduler, engine.scheduler.limits
    timed = CHUNK_STEPS if chunk else DECODE_STEPS
    steps = WARM_STEPS + timed + 1  # the last is only launched
    sequences = [_reserve(engine, vocab, context + 1, context, 2 * steps) for _ in range(rows)]
    if chunk:
        length = chunk_context + chunk
        sequences += [_reserve(engine, vocab, length, chunk_context, 1) for _ in range(steps)]
    scheduler.limits = replace(limits, token_budget=rows + chunk)  # one prompt in each step
    for sequence in sequences:
        scheduler.start(sequence)
    ends: list[float] = []
    while len(ends) < WARM_STEPS + timed:
        if engine.step():
            ends.append(time.perf_counter())
    for sequence in list(scheduler.running):
        scheduler.end(sequence)
    while engine.step() is not None:
        pass
    scheduler.limits = limits
    seconds = (ends[-1] - ends[WARM_STEPS - 1]) / timed
    return Step(rows, context, chunk, chunk_context, round(seconds, 6))


def _reserve(engine: Engine, vocab: int, length: int, cached: int, output: int) -> Sequence:
    """Marks `cached` tokens as computed. What their blocks hold does not change the work."""
    scheduler, longest = engine.scheduler, engine.scheduler.limits.max_length
    request = RequestLimits(vocab, frozenset(), longest, longest).make_request(
        random.choices(range(vocab), k=length), SamplingParams(temperature=0, max_tokens=output)
    )
    sequence = scheduler.admit_now(request)
    if sequence is None:
        raise RuntimeError(f"the pool has no room for another {length:,} tokens")
    sequence.computed = cached
    scheduler.hash_ahead(sequence)
    return sequence


def step_costs(folder: str, device: DeviceName, shape: str) -> Measurements:
    import torch

    config = EngineConfig(model=folder, load_format="dummy", device=device, tensor_library="torch")
    spec = prepare_spec(config)
    engine, limits = load_engine(spec), spec.limits
    model = spec.architecture.config
    pool_tokens = engine.pool.num_blocks * limits.block_size
    prompts = WARM_STEPS + CHUNK_STEPS + 1
    steps = [
        time_step(engine, model.vocab_size, rows, context, chunk, before)
        for rows, context, chunk, before in POINTS
        if rows + prompts * bool(chunk) <= limits.max_rows
        and rows + chunk <= limits.token_budget
        and rows * context + prompts * (chunk + before) < 0.85 * pool_tokens
    ]
    return Measurements(
        card=torch.cuda.get_device_name() if device == "cuda" else "CPU",
        shape=shape,
        pool_tokens=pool_tokens,
        block_size=limits.block_size,
        token_bytes=2 * model.num_hidden_layers * model.kv_heads * model.head_size * 2,  # bfloat16
        max_rows=limits.max_rows,
        token_budget=limits.token_budget,
        steps=steps,
        runs=[],
    )


async def serve_trace(trace: list[Arrival], vocab: int, client: Client) -> list[ServedRequest]:
    *prompts, warm = (
        random.choices(range(vocab), k=length) for length in [*(a.prompt for a in trace), 512]
    )
    await asyncio.gather(*(client.stream(warm, 4) for _ in range(16)))  # reaches every ingress
    start = time.perf_counter()

    async def send(arrival: Arrival, prompt: list[int]) -> ServedRequest:
        await asyncio.sleep(start + arrival.at - time.perf_counter())
        stream = await client.stream(prompt, arrival.output)
        times = stream.sent, stream.arrivals[0], stream.arrivals[-1]
        at, first, end = (round(when - start, 4) for when in times)
        return ServedRequest(at, arrival.prompt, arrival.output, first, end)

    return await asyncio.gather(*map(send, trace, prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shape", type=Path, default=LLAMA_8B)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rates", type=float, nargs="+", default=[6, 14], help="requests a second")
    parser.add_argument("--seconds", type=float, default=18, help="of arrivals at each rate")
    parser.add_argument("--api-server-count", type=int, default=4)
    options = parser.parse_args()
    vocab = json.loads(options.shape.read_text())["vocab_size"]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(options.shape, f"{folder}/config.json")
        with ProcessPoolExecutor(1, get_context("spawn")) as process:  # its exit frees the GPU
            future = process.submit(step_costs, folder, options.device, options.shape.stem)
            measured = future.result()
        measured.save(options.out)
        print(f"{measured.card}: {len(measured.steps)} kinds of step", flush=True)

        save_word_tokenizer(folder, vocab)
        flags = (
            f"--load-format=dummy --tensor-library=torch --device={options.device} --prefill=0 "
            f"--api-server-count={options.api_server_count}"
        )
        with start_server(
            [sys.executable, "-m", "tandem", "serve", folder, *flags.split()]
        ) as server:
            for seed, rate in enumerate(options.rates):
                trace = list(arrivals(rate, PHASES, options.seconds / len(PHASES), seed))
                served = with_client(server.url, partial(serve_trace, trace, vocab))
                measured.runs.append(Run(rate, served))
                measured.save(options.out)
                print(f"{len(served)} requests at {rate:g} a second", flush=True)


if __name__ == "__main__":
    main()
