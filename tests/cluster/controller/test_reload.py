"""New weights, for what a real cluster cannot be made to do on cue or only slowly."""

import asyncio
import math
import os
import pickle
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tandem.cluster.common.errors import Asleep, BadCheckpoint
from tandem.cluster.common.messages import ClusterState, QueueStats, SleepState
from tandem.cluster.ingress.cluster_client import ClusterClient
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.worker.checkpoint_guard import guard_checkpoint
from tandem.core.config import EngineConfig, ServeConfig
from tandem.core.errors import TandemError
from tandem.core.request import RequestLimits
from tandem.core.sampling_params import SamplingParams
from tandem.engine.reload import locate_checkpoint, spec_for
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import resolve_spec
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.tiny_models import edit_json


@pytest.fixture
def trained(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "trained")


def reloaded(first, then, **settings):
    """As an actor gets it."""
    launch = resolve_spec(EngineConfig(model=str(first), **settings), "cpu")
    return pickle.loads(pickle.dumps(spec_for(locate_checkpoint(str(then), launch), launch)))


def test_a_config_may_differ_in_what_changes_no_arithmetic(tiny_llama, trained):
    harmless = {"rope_theta": 10000, "max_position_embeddings": 9999, "pad_token_id": 7}
    edit_json(trained / "config.json", drop=["rope_parameters"], rope_scaling=None, **harmless)
    assert reloaded(tiny_llama, trained).folder == trained


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"rope_parameters": {"rope_theta": 5e5}}, "rope_theta is 500000.0 and not 10000.0"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps is 0.1"),
        ({"vocab_size": 400}, "vocab_size is 400 and not 331"),
        ({"model_type": "qwen3"}, "is not the one that Tandem started with"),
    ],
)
def test_another_network_is_refused_by_its_setting(tiny_llama, trained, changes, why):
    edit_json(trained / "config.json", **changes)
    with pytest.raises(BadCheckpoint, match=why), guard_checkpoint(reloaded(tiny_llama, trained)):
        pass


def test_a_mixture_may_name_its_layers_with_experts_in_other_words(trained, tmp_path):
    first = shutil.copytree(trained, tmp_path / "first")
    edit_json(first / "config.json", model_type="ernie4_5_moe", num_hidden_layers=4)
    shutil.copy(first / "config.json", trained)
    edit_json(trained / "config.json", num_hidden_layers=5, remove_tail_layer=True)
    edit_json(trained / "config.json", moe_layer_end_index=3)
    assert reloaded(first, trained).folder == trained
    edit_json(trained / "config.json", moe_layer_end_index=2)
    with pytest.raises(TandemError, match=r"with experts is \(1, 2\) and not \(1, 2, 3\)"):
        _ = reloaded(first, trained).folder


def test_only_an_actor_looks_for_a_folder(tiny_llama, tmp_path):
    spec = reloaded(tiny_llama, tmp_path / "elsewhere")
    with pytest.raises(BadCheckpoint, match="there is no folder"), guard_checkpoint(spec):
        pass


def test_weights_that_are_written_during_a_load_are_refused(tiny_llama, trained):
    spec, path = reloaded(tiny_llama, trained), trained / "model.safetensors"
    with guard_checkpoint(spec):
        (trained / "trainer_state.json").write_text("{}")
    with (
        pytest.raises(BadCheckpoint, match="changed while it was loaded"),
        guard_checkpoint(spec),
    ):
        path.write_bytes(path.read_bytes())


def test_a_file_that_is_cut_under_a_load_is_the_checkpoints_fault(tiny_llama, trained):
    """So that /wake_up answers with a 400, and not a 500."""
    spec = reloaded(tiny_llama, trained)
    with pytest.raises(BadCheckpoint, match="has changed since"), guard_checkpoint(spec):
        os.truncate(trained / "model.safetensors", 9999)
        load_engine(spec)


@pytest.mark.parametrize("finder", [0, 1])
def test_a_nan_is_the_checkpoints_fault_whichever_rank_finds_it(
    tiny_llama, trained, monkeypatch, finder
):
    weights = load_file(trained / "model.safetensors")
    weights["model.norm.weight"][-1] = math.nan
    save_file(weights, trained / "model.safetensors")
    if finder:  # the follower is another process
        monkeypatch.setattr("tandem.models.loader.mapped_weight.is_finite", lambda _: True)
    spec = reloaded(tiny_llama, trained, tensor_parallel_size=1 + finder)
    why = "rank 1 failed: " * finder + ".*model.norm.weight has 1 of 128 values that are NaN"
    with pytest.raises(BadCheckpoint, match=why), guard_checkpoint(spec):
        load_engine(spec)


def test_a_path_replaces_dummy_weights_and_brings_its_own_head(tiny_llama, tmp_path):
    save_predictable_model(tmp_path, noise=0.15)
    settings = {"speculative": "mtp"}
    got = reloaded(tiny_llama, tmp_path, load_format="dummy", **settings)
    wanted = resolve_spec(EngineConfig(model=str(tmp_path), **settings), "cpu")
    assert got.weights.digest() == wanted.weights.digest()
    assert got.head.source.digest() == wanted.head.source.digest()


def test_a_replica_that_missed_a_whole_sleep_continues_no_request():
    async def scenario():
        replies, asked = asyncio.Queue(), asyncio.Semaphore(0)
        replica = ClusterClient(
            ServeConfig(model="m"), 100, lambda *_: asked.release() or replies.get()
        )
        await asked.acquire()

        async def hear(**sleep_state):
            replies.put_nowait(
                ClusterState(
                    [],
                    True,
                    None,
                    {},
                    QueueStats(),
                    sleep_state=SleepState("launch", **sleep_state),
                )
            )
            await asked.acquire()

        async def has_failed(generation):
            try:
                await asyncio.wait_for(generation.advance(), 0.01)
            except (Asleep, TimeoutError) as error:
                return isinstance(error, Asleep)

        request = RequestLimits(10, frozenset(), 99, 99).make_request([1, 2], SamplingParams())
        old, new, late = (Generation(request, None) for _ in range(3))
        await hear(version=0)
        with replica.dispatcher.running(old):
            await hear(version=0)
            assert not await has_failed(old)
            await hear(version=1)
            assert await has_failed(old)
        with replica.dispatcher.running(new):
            assert not await has_failed(new)
        await hear(version=1, name="asleep")
        with replica.dispatcher.running(late):  # it was being tokenized
            assert await has_failed(late)
        await replica._tasks.cancel()

    asyncio.run(scenario())
