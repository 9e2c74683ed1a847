"""Answers a file of prompts on all of a Ray cluster's GPUs, and resumes after a stop.

Each line of PROMPTS is like {"id": 7, "prompt": "Name a colour."}, with an id of its own. The
answers come to OUT/answers as JSON lines. Run the same command again to finish a job that was
stopped: each prompt is answered once, and as it would have been without the stop. It needs
`pip install 'ray[data]'`, and on several nodes, paths that they share:

    python examples/batch_job.py HuggingFaceTB/SmolLM2-135M-Instruct prompts.jsonl out
"""

import argparse
import zlib
from pathlib import Path
from typing import Any

import ray
from ray.data.checkpoint import CheckpointConfig

from tandem import LLM, RequestError, SamplingParams


class Answerer:
    """Ray makes one for each GPU, and calls it with batches of rows."""

    def __init__(self, model: str, max_tokens: int) -> None:
        self.llm = LLM(model, deterministic=True)
        self.max_tokens = max_tokens

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        results = self.answer(list(batch["id"]), list(batch["prompt"]))
        answers, finish_reasons = zip(*results, strict=True)
        return batch | {"answer": list(answers), "finish_reason": list(finish_reasons)}

    def answer(self, ids: list[Any], prompts: list[str]) -> list[tuple[str, str]]:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        # With a seed of its own, a row's answer does not depend on the batch that it falls into.
        seeds = [zlib.crc32(str(row_id).encode()) for row_id in ids]
        params = [SamplingParams(max_tokens=self.max_tokens, seed=seed) for seed in seeds]
        try:
            results = self.llm.chat(chats, params, use_tqdm=False)
        except RequestError as error:  # raised before any runs, and must not end the whole job
            if (half := len(ids) // 2) == 0:
                return [("", f"error: {error}")]
            return self.answer(ids[:half], prompts[:half]) + self.answer(ids[half:], prompts[half:])
        return [(result.outputs[0].text, result.outputs[0].finish_reason) for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description="Answers a file of prompts with Ray Data.")
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("prompts", type=Path, help="JSON lines with id and prompt")
    parser.add_argument("out", type=Path, help="a folder for the answers and the progress")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=1024, help="rows between two saves")
    args = parser.parse_args()
    model = str(Path(args.model).resolve()) if Path(args.model).exists() else args.model

    ray.init()  # joins the cluster at RAY_ADDRESS, or else starts one here
    gpus = int(ray.cluster_resources().get("GPU", 0))
    # Ray Data notes the ids of each file that it has written whole, and leaves them out next time.
    ray.data.DataContext.get_current().checkpoint_config = CheckpointConfig(
        "id", str(args.out.resolve() / "progress"), delete_checkpoint_on_success=False
    )
    (
        ray.data.read_json(str(args.prompts.resolve()))
        .repartition(target_num_rows_per_block=args.batch_size)
        .map_batches(
            Answerer,
            fn_constructor_args=(model, args.max_tokens),
            batch_size=args.batch_size,
            compute=ray.data.ActorPoolStrategy(size=max(gpus, 1)),
            num_gpus=min(gpus, 1),
            num_cpus=0,  # on two cores, a resumed job would have none left to read and write with
        )
        .write_json(str(args.out.resolve() / "answers"))
    )


if __name__ == "__main__":
    main()
