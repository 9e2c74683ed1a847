"""Times new weights and a sleep on a GPU at the llama-8b shape, in `tandem.LLM` or in a server.

    python -m benchmarks.loading.update_time [--folder DIR] [--http]

It writes 16 GB of safetensors into the folder, unless they are there. PyTorch holds the tensors.
"""

import argparse
import json
import sys
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common.models import LLAMA_8B
from benchmarks.common.server import start_server
from benchmarks.loading.random_checkpoint import checkpoint_folder
from tandem import LLM, SamplingParams
from tandem.core.weight_files import weight_files

RUNS = 3
PROMPT, GREEDY = [*range(100)], SamplingParams(temperature=0, max_tokens=8)


Call = Callable[[], object]


def time_calls(answer: Call, expected: object, *rounds: dict[str, Call]) -> None:
    """Each round's calls bring the same weights back, and so must leave the answer as it was."""
    import torch

    for calls in rounds:
        for _ in range(RUNS):
            for name, call in calls.items():
                began = time.perf_counter()
                call()
                seconds, (free, total) = time.perf_counter() - began, torch.cuda.mem_get_info()
                print(f"| {name} | {seconds:.2f} | {(total - free) / 2**30:.1f} |", flush=True)
            if answer() != expected:
                raise RuntimeError("the same weights gave another answer")


def measure_llm(folder: Path) -> None:
    from safetensors.torch import load_file

    llm = LLM(folder, device="cuda", gpu_memory_utilization=0.7)
    answer = partial(llm.generate, PROMPT, GREEDY)
    expected = answer()  # with nothing cached, as after each call
    time_calls(
        answer,
        expected,
        {"update from the page cache": partial(llm.update_weights, folder)},
        {"sleep": llm.sleep, "wake-up": llm.wake_up},
    )
    tensors = {n: x for path in weight_files(folder) for n, x in load_file(path, "cuda").items()}
    time_calls(
        answer, expected, {"update from device tensors": partial(llm.update_weights, tensors)}
    )


def measure_server(folder: Path) -> None:
    def post(path: str, **body: object) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def answer() -> object:
        settings = {"temperature": 0, "max_tokens": 8, "return_token_ids": True}
        return post("/v1/completions", prompt=PROMPT, **settings)["choices"][0]["token_ids"]

    command = [sys.executable, "-m", "tandem", "serve", str(folder), "--enable-sleep-mode"]
    with start_server(command) as server:
        time_calls(
            answer,
            answer(),
            {"/update_weights": partial(post, "/update_weights", model_path=str(folder))},
            {route: partial(post, route) for route in ("/sleep?level=1", "/wake_up")},
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--http", action="store_true", help="through `tandem serve`")
    options = parser.parse_args()
    with checkpoint_folder(LLAMA_8B, options.folder) as folder:
        print("| call | seconds | GiB in use on the card afterwards |\n" + "| --- " * 3 + "|")
        (measure_server if options.http else measure_llm)(folder.resolve())


if __name__ == "__main__":
    main()
