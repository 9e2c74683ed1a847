"""`tandem serve --replace` under load, on a cluster whose one worker node has no spare room."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cluster.launch.test_existing_cluster import ADDRESS, start_nodes
from tests.cluster.server import Server, eventually
from tests.cluster.steady_load import SteadyLoad, answers_of
from tests.helpers.network_namespace import run_in_namespace
from tests.helpers.tiny_models import save_random_model

FLAGS = f"--address {ADDRESS} --device cpu --num-threads 1 --host 0.0.0.0 --min-remote-prefill 0"


@pytest.mark.timeout(620)
def test_updates_and_a_failed_one_lose_no_stream_and_change_no_answer(tmp_path):
    save_random_model(tmp_path / "model", "llama", max_position_embeddings=1024)
    script = f"from {__name__} import scenario; scenario({str(tmp_path)!r})"
    done = run_in_namespace([sys.executable, "-c", script], timeout=600)
    assert done.returncode == 0, done.stdout[-6000:]
    print(done.stdout[-1000:])


def scenario(folder):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        start_nodes(Path(folder), Path(scratch))
        try:
            check(Path(folder) / "model")
        finally:
            print(*(path.read_text() for path in Path(scratch).glob("ray/*_latest/logs/tandem-*")))


def updates(server):
    events = json.loads(server.request("/cluster")[1])["events"]
    return " | ".join(event["message"] for event in events if event["kind"] == "update")


def check(model):
    halves = f"{FLAGS} --actors-per-device 2 --num-blocks 128"
    whole = f"{FLAGS} --replace --actors-per-device 1 --prefill 0"
    answers = answers_of(model)
    with Server(model, halves) as first, SteadyLoad(first, answers, may_be_refused=True) as load:
        # Actor for actor, although the two versions could not use each other's blocks.
        old = {actor["id"] for actor in first.actors()}
        with Server(model, f"{halves} --replace --block-size 32", port=first.port) as second:
            assert first.process.wait(10) == 0 and "has taken the application over" in first.log()
            load.wait_for_answers()
            new = {actor["id"] for actor in second.actors()}
            assert len(new) == 2 and not new & old
            assert "to keep 1 actors" in updates(second) and "keep 0" not in updates(second)
            eventually(lambda: second.metric("handoffs_total") > 0)
            print(f"longest wait for a first token, actor for actor: {load.longest_wait:.1f} s")

            # This one needs the whole node, and then cannot load.
            command = [sys.executable, "-m", "tandem", "serve", model, "--port", str(first.port)]
            command += f"{whole} --num-blocks 999999999".split()
            failed = subprocess.run(command, capture_output=True, text=True)
        assert failed.returncode == 1 and "--num-blocks 999999999 takes" in failed.stderr
        assert failed.stderr.endswith("The application keeps running.\n"), failed.stderr
        load.wait_for_answers()
        eventually(lambda: len(first.actors()) == 2, 90)
        assert not new & {actor["id"] for actor in first.actors()}
        assert "requests wait" in updates(first) and "serves again" in updates(first)

        with Server(model, f"{whole} --num-blocks 128", port=first.port) as last:
            load.wait_for_answers()
            assert len(last.actors()) == 1
            print(f"longest wait for a first token, with no room: {load.longest_wait:.1f} s")
            command = [sys.executable, "-m", "tandem", "stop"]
            stopping = subprocess.Popen(command)
            load.wait_until_refused()
            assert stopping.wait(120) == 0 and last.process.wait(10) == 0, last.log()
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "does not run" in again.stderr
    print(f"{len(load.served_by)} answers")
