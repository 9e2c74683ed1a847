"""Times workloads through vLLM's `LLM`, in a child process with vLLM's own Python."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.common.models import model_folder
from benchmarks.common.workloads import Workload

_WORKER = Path(__file__).with_name("vllm_worker.py")
# These hold every standard workload. The rest are vLLM's defaults.
_SETTINGS = {"max_model_len": 8192, "max_num_seqs": 256}


def for_vllm(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config as vLLM takes it, and the settings of its `LLM`."""
    if config["model_type"] != "qwen3_5_text":
        return config, _SETTINGS
    whole = {  # vLLM has no class for the text model alone
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": {key: value for key, value in config.items() if key != "architectures"},
        "vision_config": {"out_hidden_size": config["hidden_size"], "deepstack_visual_indexes": []},
        **{key: config[key] for key in ("torch_dtype", "tie_word_embeddings")},
    }
    return whole, _SETTINGS | {"language_model_only": True}


@contextmanager
def start_vllm(
    python: Sequence[str], config: dict[str, Any], kv_bytes: int | None = None
) -> Iterator[Callable[[Workload], float]]:
    """Yields a function that gives a workload's seconds. Its first call waits for the start.
    Without `kv_bytes`, vLLM takes most of the GPU."""
    config, settings = for_vllm(config)
    if kv_bytes:  # the share is then only checked against the free memory at start
        settings = settings | {"kv_cache_memory_bytes": kv_bytes, "gpu_memory_utilization": 0.02}
    read_fd, write_fd = os.pipe()  # vLLM logs to stdout
    with (
        model_folder(config) as folder,
        tempfile.TemporaryFile("w+") as log,
        open(read_fd) as replies,
        subprocess.Popen(
            [
                *python,
                _WORKER,
                folder,
                f"--reply-fd={write_fd}",
                f"--settings={json.dumps(settings)}",
            ],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[write_fd],
        ) as worker,
    ):
        os.close(write_fd)

        def seconds(workload: Workload) -> float:
            assert worker.stdin
            with suppress(BrokenPipeError):
                worker.stdin.write(f"{json.dumps(asdict(workload))}\n".encode())
            if not (reply := replies.readline()):
                log.seek(0)
                raise RuntimeError(f"vLLM ended:\n{log.read()[-6000:]}")
            return float(reply)

        yield seconds
