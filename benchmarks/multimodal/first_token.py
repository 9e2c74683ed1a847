"""Times SmolVLM's first token on the CPU, from a JPEG: through HTTP, and by transformers.

python -m benchmarks.multimodal.first_token    # about ten minutes on two cores
"""

import argparse
import base64
import io
import json
import os
import statistics
import sys
import time
import urllib.request
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.common.server import Server, start_server

MODEL, RUNS = "HuggingFaceTB/SmolVLM-256M-Instruct", 3
EDGES = (512, 2048)  # to which the processor resizes; the second is its default


def random_jpeg() -> bytes:
    colors = np.random.default_rng().integers(0, 256, (24, 32, 3), np.uint8)
    Image.fromarray(colors).resize((1024, 768)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def query_tandem(server: Server, jpeg: bytes, text: str, edge: int) -> int:
    """Returns the prompt's length."""
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
    body = {"model": MODEL, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
    data = json.dumps(body | {"mm_processor_kwargs": {"size": {"longest_edge": edge}}}).encode()
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"{server.url}/v1/chat/completions", data, headers)
    with urllib.request.urlopen(request) as response:
        return int(json.load(response)["usage"]["prompt_tokens"])


def query_transformers(model: Any, processor: Any, jpeg: bytes, text: str, edge: int) -> int:
    chat = [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "image"}]}]
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True),
        images=[Image.open(io.BytesIO(jpeg))],
        size={"longest_edge": edge},
        return_tensors="pt",
    )
    model.generate(**inputs.to(model.dtype), max_new_tokens=1, do_sample=False)
    return len(inputs["input_ids"][0])


def timed(query: Callable[..., int], *arguments: object) -> tuple[float, int]:
    time.sleep(0.5)  # the server may just have been resumed, with timers to catch up on
    start = time.perf_counter()
    length = query(*arguments)
    return time.perf_counter() - start, length


def fastest_model(processor: Any) -> Any:
    """bfloat16 wins only where the CPU has instructions for it."""
    models = [
        AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    arguments = (processor, random_jpeg(), "", EDGES[0])
    return min(
        models, key=lambda m: min(timed(query_transformers, m, *arguments) for _ in range(2))
    )


def one_run(server: Server, model: Any, processor: Any, edge: int) -> list[float]:
    """Each prompt begins with new text, so that the prefix cache cannot help."""
    jpeg, text, other = random_jpeg(), uuid.uuid4().hex[:8], uuid.uuid4().hex[:8]
    ours, length = timed(query_tandem, server, jpeg, text, edge)
    cached, _ = timed(query_tandem, server, jpeg, other, edge)
    with server.frozen():
        theirs, their_length = timed(query_transformers, model, processor, jpeg, text, edge)
    if length != their_length:
        raise RuntimeError(f"the prompts differ in length: {length} and {their_length}")
    return [ours, theirs, cached]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(cores := len(os.sched_getaffinity(0)))
    automatic: Any = AutoProcessor
    processor = automatic.from_pretrained(MODEL)
    model = fastest_model(processor)
    print(f"{cores} cores. Seconds, as the median of {RUNS} runs after one to warm up.\n")
    print(f"| longest edge | Tandem | transformers, {model.dtype} | Tandem, image seen before |")
    print("| --- " * 4 + "|")
    command = [sys.executable, "-m", "tandem", "serve", MODEL, "--device=cpu", "--prefill=0"]
    with start_server(command) as server:
        for edge in EDGES:
            runs = [one_run(server, model, processor, edge) for _ in range(1 + RUNS)]
            medians = [f"{statistics.median(times):.2f}" for times in zip(*runs[1:], strict=True)]
            print(f"| {edge:,} | {' | '.join(medians)} |", flush=True)


if __name__ == "__main__":
    main()
