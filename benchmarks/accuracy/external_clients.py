"""Runs GuideLLM and lm-evaluation-harness, unmodified, against a server on the CPU.

python -m venv TOOLS
TOOLS/bin/pip install guidellm==0.8.1 'lm-eval[api,hf]==0.4.13' torch==2.13.0 transformers==5.27.1
python -m benchmarks.accuracy.external_clients --tools TOOLS
"""

import argparse
import json
import os
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.common.models import SMOLLM2
from benchmarks.common.server import start_server

ROUTES = ("/v1/chat/completions", "/v1/completions")
TASKS = Path(__file__).parent / "tasks"
METRICS = {"easy_choice": "acc", "easy_generate": "exact_match"}
TOLERANCE = 0.01  # nats, on the log-likelihood of a whole choice
NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@dataclass(frozen=True)
class Evaluation:
    accuracies: dict[str, float]  # by task
    likelihoods: list[float]  # of every choice of every question
    generations: list[str]


def run(program: Path, arguments: list[str], key: str) -> None:
    env = os.environ | NO_TELEMETRY | {"OPENAI_API_KEY": key}
    done = subprocess.run([program, *arguments], cwd=TASKS, env=env, capture_output=True, text=True)
    if done.returncode:
        output = done.stdout[-2000:] + done.stderr[-8000:]
        sys.exit(f"{output}\n{program.name} ended with status {done.returncode}")


def run_guidellm(program: Path, url: str, route: str, key: str) -> list[str]:
    """Prints a row of the table, and returns the failures."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        arguments = [
            f"--backend=kind=openai_http,target={url},request_format={route},api_key={key}",
            "--profile=kind=concurrent,streams=4",
            "--constraint=kind=max_requests,count=12",
            "--data=kind=synthetic_text,prompt_tokens=64,output_tokens=16",
            f"--output=kind=json,path={report}",
        ]
        run(program, ["run", "--disable-console-interactive", *arguments], key)
        [benchmark] = json.loads(report.read_text())["benchmarks"]
    metrics = benchmark["metrics"]
    succeeded, errored = (metrics["request_totals"][status] for status in ("successful", "errored"))
    first = metrics["time_to_first_token_ms"]["successful"]["median"]
    rate = metrics["output_tokens_per_second"]["successful"]["mean"]
    print(f"| {route} | {succeeded} | {errored} | {first:.0f} | {rate:.0f} |", flush=True)
    if succeeded and not errored:
        return []
    errors = {request["info"]["error"] for request in benchmark["requests"]["errored"]}
    return [f"{route}: {succeeded} requests succeeded and {errored} errored", *sorted(errors)]


def run_lm_eval(program: Path, backend: str, settings: str, key: str) -> Evaluation:
    with tempfile.TemporaryDirectory() as folder:
        model = [f"--model={backend}", f"--model_args={settings}", "--device=cpu"]
        tasks = ["--include_path=.", f"--tasks={','.join(METRICS)}", "--batch_size=4"]
        run(program, ["run", *model, *tasks, "--log_samples", f"--output_path={folder}"], key)
        rows = {task: read_samples(Path(folder), task) for task in METRICS}
    return Evaluation(
        {task: mean(row[metric] for row in rows[task]) for task, metric in METRICS.items()},
        [float(value) for row in rows["easy_choice"] for value, _ in row["filtered_resps"]],
        [row["filtered_resps"][0] for row in rows["easy_generate"]],
    )


def read_samples(folder: Path, task: str) -> list[dict[str, Any]]:
    [log] = folder.rglob(f"samples_{task}_*.jsonl")
    return sorted(map(json.loads, log.read_bytes().splitlines()), key=lambda row: row["doc_id"])


def compare(ours: Evaluation, oracle: Evaluation) -> list[str]:
    """Prints the comparison, and returns the failures."""
    failures = []
    print("\n| lm-eval task | accuracy | transformers, float32 |\n" + "| --- " * 3 + "|")
    for task in METRICS:
        got, expected = ours.accuracies[task], oracle.accuracies[task]
        print(f"| {task} | {got:.2f} | {expected:.2f} |")
        if got != expected:
            failures.append(f"{task}: the accuracy is {got:.2f}, and the oracle's {expected:.2f}")
    differences = [abs(a - b) for a, b in zip(ours.likelihoods, oracle.likelihoods, strict=True)]
    same = [a == b for a, b in zip(ours.generations, oracle.generations, strict=True)]
    print(
        f"\nThe largest difference in {len(differences)} log-likelihoods is {max(differences):.1e}."
    )
    print(f"{sum(same)} of {len(same)} generations are identical.")
    if far := sum(not difference <= TOLERANCE for difference in differences):  # a NaN counts too
        failures.append(f"{far} log-likelihoods differ from the oracle's by more than {TOLERANCE}")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", type=Path, required=True, help="a venv with both tools")
    tools = parser.parse_args().tools.resolve()
    guidellm, lm_eval = tools / "bin/guidellm", tools / "bin/lm-eval"
    for program in (guidellm, lm_eval):
        if not program.exists():
            parser.error(f"{program} does not exist; --help says how to install it")
    key, failures = f"sk-{secrets.token_hex(16)}", []
    command = [sys.executable, "-m", "tandem", "serve", SMOLLM2, "--device=cpu", "--api-key", key]
    with start_server(command) as server:
        print("| GuideLLM | successful | errored | median TTFT, ms | output tokens/s |")
        print("| --- " * 5 + "|")
        for route in ROUTES:
            failures += run_guidellm(guidellm, server.url, route, key)
        settings = f"model={SMOLLM2},base_url={server.url}/v1/completions"
        ours = run_lm_eval(lm_eval, "local-completions", settings, key)
    failures += compare(
        ours, run_lm_eval(lm_eval, "hf", f"pretrained={SMOLLM2},dtype=float32", key)
    )
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
