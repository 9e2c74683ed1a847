"""Times ERNIE-4.5-VL's encoder pass on a GPU beside transformers', and then the whole model.

python -m benchmarks.multimodal.vision_encoder
"""

import argparse
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Ernie4_5_VLMoeConfig, Ernie4_5_VLMoeForConditionalGeneration
from transformers.models.ernie4_5_vl_moe import image_processing_pil_ernie4_5_vl_moe as processing

from tandem import SamplingParams
from tandem.core.config import EngineConfig
from tandem.core.pictures import MAX_PATCHES, Picture, Size
from tandem.core.request import RequestLimits
from tandem.engine.engine import Engine
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.registry import read_architecture
from tandem.models.vision.registry import load_tower
from tandem.ops.backend import Backend

RUNS, TOKEN_SIDE = 11, 28
WORKLOADS = {  # each picture's frames, and its rows and columns of tokens
    "one image of 448 x 448": [(1, 16, 16)],
    "one image of 1,344 x 1,344": [(1, 48, 48)],
    "one image of 1,792 x 1,792": [(1, 64, 64)],
    "six images of mixed sizes": [(1, n, 3 * n // 2) for n in (8, 12, 16, 20, 24, 28)],
    "16 frames of 448 x 448": [(2, 16, 16)] * 8,
}


def random_picture(frames: int, rows: int, columns: int) -> Picture:
    size = Size(frames, rows * TOKEN_SIDE, columns * TOKEN_SIDE)
    return Picture.of(np.random.default_rng().bytes(3 * int(np.prod(size))), size, rows, columns)


def to_patches(pictures: list[Picture]) -> tuple[torch.Tensor, torch.Tensor]:
    """The patches and their grids, in the form that transformers takes."""
    arrays = [np.frombuffer(p.pixels, np.uint8).reshape(*p.size, 3) for p in pictures]
    frames = [frame for array in arrays for frame in array]
    processed = processing.Ernie4_5_VLMoeImageProcessorPil()(frames, do_resize=False)
    grids = [(p.size.frames, 2 * p.rows, 2 * p.columns) for p in pictures]
    return torch.as_tensor(np.array(processed["pixel_values"])).cuda(), torch.tensor(grids).cuda()


def encode(model: Any, patches: torch.Tensor, grids: torch.Tensor) -> Any:
    return model.resampler_model(model.vision_tower(patches, grids).last_hidden_state, grids)


def median_ms(*candidates: Callable[[], object]) -> list[float]:
    """The median milliseconds of each candidate. They take turns, so that drift hits all."""

    def once(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    runs = [[once(work) for work in candidates] for _ in range(2 + RUNS)]
    return [statistics.median(times) for times in zip(*runs[2:], strict=True)]


def compare_towers(folder: Path) -> None:
    small_text_config = {"num_hidden_layers": 2, "vocab_size": 128, "moe_num_experts": 8}
    with torch.device("cuda"):
        model: Any = Ernie4_5_VLMoeForConditionalGeneration(
            Ernie4_5_VLMoeConfig(text_config=small_text_config)
        )
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder)
    theirs, exact = (
        model.from_pretrained(folder, dtype=dtype).cuda().model
        for dtype in (torch.bfloat16, torch.float32)
    )
    tower_spec, device = read_architecture(folder).tower, Backend.choose("cuda", "torch").open(1)
    assert tower_spec
    ours = load_tower(
        LayerLoader(device, Checkpoint(folder, tower_spec.weight_shapes()), LoadQueue(device)),
        tower_spec,
        MAX_PATCHES,
    )
    print("| pictures | tokens | ms | transformers | ratio | error | transformers' error |")
    print("| --- " * 7 + "|")
    for name, sizes in WORKLOADS.items():
        pictures = [random_picture(*size) for size in sizes]
        patches, grids = to_patches(pictures)
        run_theirs, expected = (
            partial(encode, theirs, patches.bfloat16(), grids),
            encode(exact, patches, grids),
        )
        our_ms, their_ms = median_ms(partial(ours, pictures), run_theirs)
        [data] = device.download([ours(pictures)])()
        got = torch.tensor(data).view(torch.bfloat16).view(-1, expected.shape[1])[: len(expected)]
        errors = [(x.cuda() - expected).norm() / expected.norm() for x in (got, run_theirs())]
        print(
            f"| {name} | {len(expected):,} | {our_ms:.1f} | {their_ms:.1f} "
            f"| {their_ms / our_ms:.2f} | {errors[0]:.1%} | {errors[1]:.1%} |"
        )


def run_first_token(engine: Engine, pictures: list[Picture]) -> None:
    """Runs 32 random tokens, which miss the prefix cache, and the next picture."""
    picture = replace(pictures.pop(), start=32)
    tokens = [*np.random.default_rng().integers(9999, size=32).tolist(), *[0] * picture.tokens, 1]
    limits = RequestLimits(9999, frozenset(), 8192, 8192)
    request = limits.make_request(tokens, SamplingParams(max_tokens=1))
    engine.scheduler.add(replace(request, pictures=(picture,)))
    engine.scheduler.start(*engine.scheduler.admit())
    while engine.step() is not None:
        pass


def time_whole_model(folder: Path) -> None:
    Ernie4_5_VLMoeConfig().save_pretrained(folder)
    engine = load_engine(prepare_spec(EngineConfig(model=str(folder), load_format="dummy")))
    print("\n| image | first token, ms | with the image seen before |\n" + "| --- " * 3 + "|")
    for side in (16, 48):
        images = [random_picture(1, side, side) for _ in range(2 + RUNS)]
        new, seen = median_ms(*(partial(run_first_token, engine, [*images]) for _ in range(2)))
        print(f"| {side * TOKEN_SIDE:,} x {side * TOKEN_SIDE:,} | {new:.1f} | {seen:.1f} |")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.cuda.get_device_name()}. Medians of {RUNS} runs.\n")
    for measure in (compare_towers, time_whole_model):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            measure(Path(folder))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
