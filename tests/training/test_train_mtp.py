"""`tandem train-mtp` from end to end: its time limit, its errors, and the head that it saves."""

import json
import random
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors import safe_open

from tandem import LLM, SamplingParams
from tandem.core.config import TrainConfig
from tandem.models.loader.mtp_weights import HEAD_FILE, VOCABULARY
from tandem.training import train_mtp
from tandem.training.autograd import Paddle
from tandem.training.trainer import Trainer
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.tiny_models import VOCAB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its next token depends mostly on the last, which a head can learn in seconds."""
    folder = tmp_path_factory.mktemp("model")
    save_predictable_model(folder, noise=0.1)
    return folder


def start(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tandem", "train-mtp", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def served_tokens_per_step(folder, head):
    llm = LLM(
        folder, speculative="mtp", mtp_weights=head, adaptive_speculation=False, num_blocks=99
    )
    llm.generate([[i] for i in range(100)], SamplingParams(temperature=0, max_tokens=100))
    return llm.draft_counts().tokens_per_step


@pytest.mark.serial  # it must learn enough in the time given
def test_a_run_ends_in_time_with_a_head_that_serves_as_it_reported(folder, tmp_path):
    began, process = time.monotonic(), start(folder, "--out", tmp_path / "a b", "--minutes", 0.5)
    report, progress = process.communicate()
    assert process.returncode == 0, progress
    assert 22 < time.monotonic() - began < 30
    assert "of 0:30  running the model" in progress and "of 0:30  training: step" in progress
    assert f"--mtp-weights '{tmp_path}/a b'" in report
    with safe_open(tmp_path / "a b" / HEAD_FILE, "numpy") as file:
        assert file.metadata() == {"tandem_mtp_version": "1"}
    reported = float(re.search(r"([\d.]+) tokens a step", report)[1])
    assert reported > 2
    assert served_tokens_per_step(folder, tmp_path / "a b") == pytest.approx(reported, rel=0.15)


@pytest.mark.serial  # it must learn enough in the time given
def test_pytorch_learns_from_data_in_several_rounds(folder, tmp_path, monkeypatch, capsys):
    rng, data = random.Random(0), tmp_path / "data.jsonl"
    records = [{"token_ids": rng.choices(range(VOCAB), k=200)} for _ in range(100)]
    data.write_text("\n".join(map(json.dumps, records)))
    monkeypatch.setattr(train_mtp, "_MAX_STATE_BYTES", 1 << 20)
    train_step = Trainer.train_step

    def slow_at_first(self, *arguments, **options):
        time.sleep(0 if self.steps else 0.5)  # more than a round's share, which must not end them
        train_step(self, *arguments, **options)

    monkeypatch.setattr(Trainer, "train_step", slow_at_first)
    settings = {"tensor_library": "torch", "minutes": 0.25, "draft_vocab_size": 300}
    config = TrainConfig(model=str(folder), out=tmp_path, data=data, **settings)
    path, _ = train_mtp.train_head(config, time.monotonic())
    assert re.search("(training.*running.*){2}training", capsys.readouterr().err, re.DOTALL)
    with safe_open(path, "numpy") as file:
        assert file.get_tensor(VOCABULARY).shape == (300,)
    assert served_tokens_per_step(folder, path) > 1.8


def test_one_phase_does_not_hide_the_progress_of_another(capsys):
    clock = train_mtp._ProgressClock(time.monotonic(), 3600)
    for number in range(3):
        clock.show(f"running the model: {number} tokens")
        clock.show(f"training: step {number}")
    shown = [line.split("  ")[1] for line in capsys.readouterr().err.splitlines()]
    assert shown == ["running the model: 0 tokens", "training: step 0"]


@pytest.mark.usefixtures("interruptible")
@pytest.mark.serial  # it must learn enough in the time given
def test_ctrl_c_inside_a_backward_pass_keeps_what_was_learned(
    folder, tmp_path, monkeypatch, capsys
):
    gradients, matmul = Paddle.gradients, np.matmul

    def interrupted(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(
                np, "matmul", lambda *a, **k: (signal.raise_signal(signal.SIGINT), matmul(*a, **k))
            )
            return gradients(*arguments)

    monkeypatch.setattr(Paddle, "gradients", interrupted)
    (tmp_path / HEAD_FILE).write_text("an old head")
    settings = {"tensor_library": "paddle", "device": "cpu", "minutes": 0.2, "overwrite": True}
    train_mtp.train_head(TrainConfig(model=str(folder), out=tmp_path, **settings), time.monotonic())
    assert "interrupted" in capsys.readouterr().err
    assert served_tokens_per_step(folder, tmp_path) > 1.2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out {}/new --minutes 0", "--minutes is invalid"),
        ("--out {}/new --minutes 0.01", "--minutes 0.01 left no time to train"),
        ("--out {}/new --data ~nobody-at-all", "~nobody-at-all: No such file"),
        ("--out {}/new --data {}/none.txt", "none.txt: No such file"),
        ("--out {}/new --data {}/mtp.safetensors", "the model has no tokenizer"),
        ("--out {}", "exists; choose another --out, or add --overwrite"),
        ("--out {}/mtp.safetensors/below", "--out: cannot write into"),
    ],
)
def test_an_error_is_one_line_and_keeps_the_old_head(folder, tmp_path, flags, message):
    (tmp_path / HEAD_FILE).write_text("an old head")
    process = start(folder, *flags.replace("{}", str(tmp_path)).split())
    [line] = process.communicate(timeout=60)[1].splitlines()
    assert process.returncode == 1 and message in line
    assert (tmp_path / HEAD_FILE).read_text() == "an old head"
