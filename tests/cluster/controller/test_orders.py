"""Orders at moments that a real cluster cannot be made to reach on cue."""

import asyncio
from types import SimpleNamespace

import pytest

from tandem.cluster.common import ray_compat
from tandem.cluster.common.errors import TimedOut
from tandem.cluster.common.names import SCRATCH_VARIABLE
from tandem.cluster.controller.actor_calls import ActorWeights
from tandem.cluster.controller.adapter_registry import AdapterRegistry
from tandem.core.config import ServeConfig
from tandem.engine.spec_resolution import resolve_spec
from tests.helpers.adapters import save_adapter
from tests.helpers.tiny_models import save_random_model


def test_an_adapter_that_comes_before_any_actor_joins_those_of_the_launch(tmp_path, monkeypatch):
    monkeypatch.setenv(SCRATCH_VARIABLE, str(tmp_path))
    for name in "kv_get", "kv_put":
        monkeypatch.setattr(ray_compat, name, lambda *_: None)
    save_adapter(folder := tmp_path / "adapter", save_random_model(tmp_path / "base", "llama"))
    config = ServeConfig(model=str(tmp_path / "base"), lora_modules=[f"first={folder}"])
    launch = SimpleNamespace(id="launch", config=config, spec=resolve_spec(config, "cpu"))
    orders = SimpleNamespace(tell_ingresses=lambda _: asyncio.sleep(0))
    registry = AdapterRegistry(launch, SimpleNamespace(ready_groups=list), orders, None, id)

    asyncio.run(registry.load("early", str(folder), replaces=False))
    asyncio.run(registry.prepare_actor([]))
    assert list(registry.table.by_name) == ["first", "early"]


def test_a_load_that_is_late_times_out_and_ends_no_actor():
    group, ended = SimpleNamespace(worker=SimpleNamespace(call=lambda *_: asyncio.sleep(9))), {}
    workers = SimpleNamespace(ready_groups=lambda: [("a", [group])], give_up=ended.setdefault)
    with pytest.raises(TimedOut):
        asyncio.run(ActorWeights(workers).load(None, 1, seconds=0.01))
    assert not ended
