"""Weights that are filled on several threads, as on a GPU, and random ones."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tandem import LLM, SamplingParams
from tandem.core.config import EngineConfig
from tandem.core.progress import Progress, ProgressBar
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.models.loader import load_queue
from tandem.models.loader.checkpoint import UnreadableWeights
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.weight_source import RandomWeight, SavedWeight
from tandem.ops.backend import Backend
from tandem.ops.device import CpuDevice
from tests.helpers.tiny_models import save_random_model
from tests.ops.harness import Harness, bfloat16_bits


@pytest.fixture
def device(backend):
    device = backend.open(2)
    device.load_threads = 4
    return device


def values(device, weight):
    weight.copy_to(device, out := device.empty(weight.shape, "bfloat16"))
    return Harness(device).get(out)


def test_jobs_overlap_up_to_a_bound_and_are_done_when_the_block_ends(device, monkeypatch):
    monkeypatch.setattr(load_queue, "_MAX_BYTES_IN_FLIGHT", 30)
    barrier, running, concurrency, reports = threading.Barrier(3, timeout=20), [], [], []

    def job(waits=True):
        running.append(None)
        concurrency.append(len(running))
        if waits:
            barrier.wait()
        running.pop()

    with LoadQueue(device, reports.append) as queue:
        for _ in range(9):
            queue.submit(10, job)
        queue.submit(100, lambda: job(waits=False))
    assert (len(concurrency), max(concurrency), concurrency[-1]) == (10, 3, 1)
    assert reports == sorted(reports) and reports[-1] == 190


def test_a_file_that_changes_under_the_load_threads_fails_the_load(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(CpuDevice, "load_threads", 2)
    spec = prepare_spec(EngineConfig(model=str(shutil.copytree(tiny_llama, tmp_path / "model"))))
    os.utime(tmp_path / "model/model.safetensors", (0, 0))
    with pytest.raises(UnreadableWeights, match="has changed since it was opened"):
        load_engine(spec)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("load")]


@pytest.mark.parametrize("library", ["paddle", "torch"])
def test_either_library_casts_and_cuts_on_many_threads_at_once(backend, library):
    pytest.importorskip(library)
    device, rng = Backend(backend.device, library).open(2), np.random.default_rng(0)
    wholes = [rng.integers(-99, 99, (64, 512)).astype(kind) for kind in ("f2", "f4") * 100]

    def load(whole):
        saved = bfloat16_bits(whole) if whole[0, 0] % 2 else whole
        weight = SavedWeight.of(saved).part(1, range(128, 256))
        weight.copy_to(device, out := device.empty(weight.shape, "bfloat16"))
        return out

    with ThreadPoolExecutor(8) as threads:
        for whole, out in zip(wholes, threads.map(load, wholes), strict=True):
            assert (Harness(device).get(out) == whole[:, 128:256]).all()


@pytest.mark.gpu
def test_a_gpus_threads_load_what_one_thread_does(tmp_path):
    save_random_model(tmp_path, "deepseek_v3")
    for quantization in (None, "wint4"):
        one, many = (
            LLM(
                tmp_path, num_threads=n, quantization=quantization, num_blocks=8, deterministic=True
            )
            for n in (1, 8)
        )
        params = SamplingParams(seed=0)
        assert one.generate(list(range(50)), params) == many.generate(list(range(50)), params)


def test_random_weights_are_spread_as_asked_and_alike_on_every_device(device):
    weight = RandomWeight(whole=(7, 40_000), mean=1, deviation=0.25, seed=5)
    whole = values(device, weight)
    assert (whole.mean(), whole.std()) == pytest.approx((1, 0.25), abs=2e-3)
    assert np.abs(np.corrcoef(whole) - np.eye(7)).max() < 0.03
    assert (values(Backend.choose("cpu", None).open(1), weight) == whole).all()
    other = RandomWeight(whole=(7, 40_000), mean=1, deviation=0.25, seed=6)
    assert abs(np.corrcoef(values(device, other).ravel(), whole.ravel())[0, 1]) < 0.01


def test_a_part_of_a_random_weight_is_that_part_of_the_whole(device):
    weight = RandomWeight(whole=(6, 50), mean=0, deviation=1, seed=1)
    whole = values(device, weight)
    assert (values(device, weight.part(0, range(2, 4))) == whole[2:4]).all()
    assert (values(device, weight.part(1, range(25, 50))) == whole[:, 25:]).all()
    on_host = device.library.cast(weight.part(1, range(5)).read(device), "float32")
    assert on_host.tolist() == whole[:, :5].tolist()


def test_progress_rises_to_the_size_of_the_weights(tiny_llama):
    reports, stored = [], (tiny_llama / "model.safetensors").stat().st_size  # in float32
    load_engine(
        prepare_spec(EngineConfig(model=str(tiny_llama), num_blocks=8)), report=reports.append
    )
    assert reports == sorted(reports) and reports[0].done < reports[-1].done == reports[-1].total
    assert reports[-1].total == pytest.approx(stored / 2, rel=0.01)


def test_the_bar_shows_only_for_a_load_that_takes_a_while(capsys, monkeypatch):
    def shown():
        with ProgressBar() as bar:
            for done in (0, 4e9, 16e9):
                bar.show(Progress(int(done), int(16e9)))
        return capsys.readouterr().err

    assert shown() == ""
    monkeypatch.setattr("tandem.core.progress._QUIET_SECONDS", 0)
    assert "Loading weights: 100%" in (text := shown()) and "16.0G/16.0G" in text
