"""Workers whose sizes lay blocks out differently, with real engines and real messages."""

import random
from collections import deque
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tandem import SamplingParams
from tandem.cluster.ingress.generation import Generation
from tandem.cluster.worker.worker_core import WorkerCore
from tandem.core.config import EngineConfig, ServeConfig
from tandem.core.errors import TandemError
from tandem.core.messages import MigratePrefixes, PrefixSource, Submit
from tandem.core.request import RequestLimits
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec, resolve_spec
from tandem.kvtransfer.transports.base import Transfers
from tandem.models.loader.mtp_weights import save_head
from tests.engine.block_ownership import check_idle
from tests.engine.distributed.test_mixed_layer_ranks import FOUR_KEY_HEADS, TWO_SIZES
from tests.engine.simulation import evict_to_host, run_alone
from tests.helpers.agreement import TOLERANCE
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head
from tests.helpers.tiny_models import VOCAB, save_random_model
from tests.models.loader.test_sharding import (  # noqa: F401
    MTP,
    QUANTIZED_TOLERANCE,
    THREADED,
    follower_pools,
    make_transport,
)

LIMITS = RequestLimits(VOCAB, frozenset(), 192, 192)
SETTINGS = THREADED | {"num_blocks": 1500, "max_model_len": 192, "kv_offloading_size": 0.2}
CASES = {
    "eagle3": ("llama", {"num_key_value_heads": 4}, {}, (1, 4)),  # its head has two
    "states": ("qwen3_5_text", FOUR_KEY_HEADS, MTP, (2, 4)),
    "windows": ("gemma4_text", TWO_SIZES, {"kv_cache_dtype": "int8"}, (1, 4)),
}


class Worker:
    """It delivers each message in order, and runs each copy at once."""

    def __init__(self, network, name, spec, pools):
        self.network, self.engine = network, load_engine(spec)
        transport, endpoint = make_transport(self.engine, pools, spec.kv_layouts)
        self.endpoint = replace(
            endpoint,
            id=name,
            fingerprint=self.engine.fingerprint,
            addresses={transport.name: b""},
            groups=self.engine.scheduler.kv_cache.groups.sizes,
        )
        transfers = Transfers([transport], lambda job: job())
        self.core = WorkerCore(self.endpoint, "decode", self.engine, self, transfers, 0, float)
        self.counters = self.engine.scheduler.counters
        self.engine.scheduler.step_budget = None  # so that a pull always seems worth it
        network.workers[name] = self

    def to_actor(self, actor, message):
        self.network.mail.append((actor, message))

    def to_ingress(self, ingress, message):
        for tokens in message.tokens:
            self.network.generations[tokens.request_id].receive(tokens)


class Network:
    def __init__(self):
        self.workers, self.mail, self.generations = {}, deque(), {}

    def run_until(self, condition):
        for _ in range(5000):
            while self.mail:
                name, message = self.mail.popleft()
                self.workers[name].core.handle(message)
            if condition():
                return
            for worker in self.workers.values():
                worker.core.step()
        raise AssertionError("it never came to that")

    def submit(self, worker, request, **options):
        self.generations[request.id] = generation = Generation(request, None)
        worker.core.handle(Submit(request, **options))
        return generation

    def answer(self, worker, request, **options):
        generation = self.submit(worker, request, **options)
        self.run_until(lambda: generation.finish_reason)
        self.settle()
        return generation

    def settle(self):
        self.run_until(lambda: all(worker.core._is_empty() for worker in self.workers.values()))
        for worker in self.workers.values():
            check_idle(worker.engine.scheduler)


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_transfer_converts_blocks_both_ways(
    tmp_path,
    follower_pools,  # noqa: F811
    name,
):
    family, overrides, settings, sizes = CASES[name]
    save_random_model(tmp_path, family, **overrides)
    if settings is MTP:
        save_head(tmp_path, random_head(tmp_path), np.arange(VOCAB, dtype=np.int32))
    if name == "eagle3":
        settings = add_eagle3(tmp_path, head_dim=128)
    bound = QUANTIZED_TOLERANCE if "kv_cache_dtype" in settings else TOLERANCE["cpu"]
    network, rng = Network(), random.Random(0)

    def spec(size, **own):
        own = SETTINGS | settings | own
        return prepare_spec(EngineConfig(model=str(tmp_path), tensor_parallel_size=size, **own))

    alone = load_engine(spec(1, enable_prefix_caching=False, kv_offloading_size=0))
    first, second = (Worker(network, f"of {n}", spec(n), follower_pools) for n in sizes)
    assert first.endpoint.widths != second.endpoint.widths

    def new_request(prompt=None):
        params = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)
        return LIMITS.make_request(prompt or rng.choices(range(9, 270), k=75), params)

    def check(generation):
        [(ids, logprobs, _)] = run_alone(alone, [generation.request])
        assert generation._ids == ids
        assert generation._logprobs == pytest.approx(logprobs, abs=bound)

    for sender, receiver in pairwise((first, second, first)):
        sender.core.role = "prefill"
        check(network.answer(receiver, new_request(), source=sender.endpoint))
        sender.core.role = "decode"

        running = network.submit(sender, request := new_request())
        network.run_until(lambda running=running: running._ids)
        moved = replace(request, id=f"{request.id}-moved", tokens=(*request.tokens, *running._ids))
        network.generations[moved.id] = running
        receiver.core.handle(Submit(moved, sender.endpoint, continues=request.id))
        network.settle()
        check(running)

        network.answer(sender, request := new_request())
        evict_to_host(sender.engine)
        source = PrefixSource(sender.endpoint, 4)
        check(network.answer(receiver, new_request(request.tokens), cached_on=source))

        network.answer(sender, request := new_request())
        sender.core.handle(MigratePrefixes(receiver.endpoint.id))
        network.settle()
        before = receiver.counters.device_hits
        check(network.answer(receiver, new_request(request.tokens)))

        counters = receiver.counters
        assert (counters.handoffs, counters.migrations, counters.peer_hits) == (1, 1, 64)
        assert counters.device_hits - before == 64
        assert not counters.handoff_failures + counters.prefix_pull_failures


def test_scales_that_are_too_few_for_a_gpus_copies_are_refused(tmp_path):
    save_random_model(tmp_path, "gemma4_text", intermediate_size=256, **TWO_SIZES)
    settings = {"tensor_parallel_size": 4, "prefill_tensor_parallel_size": 1, "block_size": 4}
    config = ServeConfig(model=str(tmp_path), kv_cache_dtype="fp8", **settings)
    with pytest.raises(TandemError, match=r"is 1 and .* is 4, but .* 4 tokens; raise --block-size"):
        resolve_spec(config, "cuda")
    resolve_spec(config, "cpu")
    resolve_spec(config.model_copy(update={"block_size": 8}), "cuda")
