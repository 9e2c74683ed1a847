"""Times ERNIE-4.5-VL's encoder pass on a GPU beside transformers', and then the whole model.

python -m benchmarks.multimodal.vision_encoder
"""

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
from tandem.engine.spec import prepare_spec
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.registry import read_architecture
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


def patches_of(pictures: list[Picture]) -> tuple[torch.Tensor, torch.Tensor]:
    """As transformers takes them."""
    arrays = [np.frombuffer(p.pixels, np.uint8).reshape(*p.size, 3) for p in pictures]
    frames = [frame for array in arrays for frame in array]
    made = processing.Ernie4_5_VLMoeImageProcessorPil()(frames, do_resize=False)
    grids = [(p.size.frames, 2 * p.rows, 2 * p.columns) for p in pictures]
    return torch.as_tensor(np.array(made["pixel_values"])).cuda(), torch.tensor(grids).cuda()


def encode(model: Any, patches: torch.Tensor, grids: torch.Tensor) -> Any:
    return model.resampler_model(model.vision_tower(patches, grids).last_hidden_state, grids)


def milliseconds(*rivals: Callable[[], object]) -> list[float]:
    """They take turns."""

    def once(work: Callable[[], object]) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    runs = [[once(work) for work in rivals] for _ in range(2 + RUNS)]
    return [statistics.median(times) for times in zip(*runs[2:], strict=True)]


def compare_towers(folder: Path) -> None:
    little = {"num_hidden_layers": 2, "vocab_size": 128, "moe_num_experts": 8}
    with torch.device("cuda"):
        whole: Any = Ernie4_5_VLMoeForConditionalGeneration(
            Ernie4_5_VLMoeConfig(text_config=little)
        )
    for weight in whole.parameters():
        weight.data = weight.data.bfloat16()
    whole.save_pretrained(folder)
    theirs, exact = (
        whole.from_pretrained(folder, dtype=dtype).cuda().model
        for dtype in (torch.bfloat16, torch.float32)
    )
    design, device = read_architecture(folder).tower, Backend.choose("cuda", "torch").open(1)
    assert design
    ours = design.load(
        LayerLoader(device, Checkpoint(folder, design.weight_shapes()), LoadQueue(device)),
        MAX_PATCHES,
    )
    print("| pictures | tokens | ms | transformers | ratio | error | transformers' error |")
    print("| --- " * 7 + "|")
    for name, sizes in WORKLOADS.items():
        pictures = [random_picture(*size) for size in sizes]
        patches, grids = patches_of(pictures)
        rival, expected = (
            partial(encode, theirs, patches.bfloat16(), grids),
            encode(exact, patches, grids),
        )
        own, other = milliseconds(partial(ours, pictures), rival)
        [data] = device.download([ours(pictures)])()
        got = torch.tensor(data).view(torch.bfloat16).view(-1, expected.shape[1])[: len(expected)]
        errors = [(x.cuda() - expected).norm() / expected.norm() for x in (got, rival())]
        print(
            f"| {name} | {len(expected):,} | {own:.1f} | {other:.1f} | {other / own:.2f} "
            f"| {errors[0]:.1%} | {errors[1]:.1%} |"
        )


def first_token(engine: Engine, supply: list[Picture]) -> None:
    """Of 32 random tokens, which the prefix cache cannot know, and then a picture."""
    picture = replace(supply.pop(), start=32)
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
        new, seen = milliseconds(*(partial(first_token, engine, [*images]) for _ in range(2)))
        print(f"| {side * TOKEN_SIDE:,} x {side * TOKEN_SIDE:,} | {new:.1f} | {seen:.1f} |")


def main() -> None:
    print(f"{torch.cuda.get_device_name()}. Medians of {RUNS} runs.\n")
    for measure in (compare_towers, time_whole_model):
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            measure(Path(folder))
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
