"""The programs in examples/, run as a user runs them, on a tiny model."""

import json
import os
import re
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from statistics import fmean

import pytest

from tandem import LLM, SamplingParams
from tandem.cluster.ray_settings import configure_ray
from tests.cluster.server import eventually
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.network_namespace import ROOT, run_in_namespace
from tests.helpers.quantized.makers.recipes import LIBRARIES
from tests.helpers.tiny_models import save_random_model

PROMPTS = {f"{number:03}": f"Say {number}, «twice»." for number in range(240)}
TOO_LONG = "100"
PROMPTS[TOO_LONG] = "word " * 200
BATCH, TOKENS = 16, 200


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_random_model(folder := tmp_path_factory.mktemp("chat"), "llama")
    return add_tokenizer(folder)


def example(name, *arguments):
    return [sys.executable, str(ROOT / "examples" / name), *map(str, arguments)]


def chat(prompt):
    return [{"role": "user", "content": prompt}]


def test_the_reward_of_the_grpo_loop_rises_and_its_model_is_saved(model, tmp_path):
    flags = ["--steps", "14", "--prompts", "4", "--learning-rate", "1e-3", "--out"]
    done = subprocess.run(
        example("grpo.py", model, *flags, tmp_path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    rewards = [float(found) for found in re.findall(r"reward (\S+)", done.stdout)]
    assert len(rewards) == 14
    assert fmean(rewards[:3]) < 0.1 and fmean(rewards[-3:]) > 0.4, rewards
    with LLM(tmp_path) as trained:
        [result] = trained.chat(chat("What is 2 + 3?"), SamplingParams(temperature=0, max_tokens=4))
    assert result.outputs[0].text.isdigit()


def test_a_batch_job_that_is_killed_resumes_and_answers_each_prompt_once(model, tmp_path):
    if not LIBRARIES.exists():
        pytest.skip(f"pandas and pyarrow are not in {LIBRARIES}; `make test` installs them")
    lines = (json.dumps({"id": key, "prompt": text}) + "\n" for key, text in PROMPTS.items())
    (tmp_path / "prompts.jsonl").write_text("".join(lines))
    script = (
        f"from {__name__} import kill_and_resume as run; run({str(model)!r}, {str(tmp_path)!r})"
    )
    done = run_in_namespace([sys.executable, "-c", script], timeout=200)
    assert done.returncode == 0, done.stdout[-6000:]

    rows = sorted(answered_rows(tmp_path / "out"), key=lambda row: row["id"])
    assert [(row["id"], row["prompt"]) for row in rows] == list(PROMPTS.items())
    assert rows.pop(int(TOO_LONG))["finish_reason"].startswith("error: messages has 1,0")
    params = [SamplingParams(max_tokens=TOKENS, seed=zlib.crc32(r["id"].encode())) for r in rows]
    with LLM(model, deterministic=True) as llm:
        results = llm.chat([chat(row["prompt"]) for row in rows], params)
    assert [row["answer"] for row in rows] == [result.outputs[0].text for result in results]


def answered_rows(out):
    files = out.glob("answers/*")
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def kill_and_resume(model, folder):
    """The namespace has no way out, and all its processes end with this one."""
    out = Path(folder, "out")
    flags = f"--batch-size {BATCH} --max-tokens {TOKENS}".split()
    job = example("batch_job.py", model, Path(folder, "prompts.jsonl"), out, *flags)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        configure_ray("127.0.0.1", Path(scratch), max_requests=1)
        os.environ.update(RAY_TMPDIR=scratch, RAY_ADDRESS="127.0.0.1:6379")
        os.environ["PYTHONPATH"] = str(LIBRARIES)
        head = "start --head --num-cpus=2 --node-ip-address=127.0.0.1 --include-dashboard=false"
        subprocess.run([Path(sys.executable).with_name("ray"), *head.split()], check=True)

        def saved():
            return [file for file in out.glob("progress/*") if "pending" not in file.name]

        with subprocess.Popen(job) as first:
            eventually(lambda: saved() or first.poll() is not None, seconds=150)
            first.kill()
        kept = {
            file: file.stat().st_mtime_ns
            for mark in saved()
            for file in out.glob(f"answers/{mark.stem}*")
        }
        assert kept and len(list(out.glob("answers/*"))) < len(PROMPTS) // BATCH

        subprocess.run(job, check=True)
        assert {file: file.stat().st_mtime_ns for file in kept} == kept
