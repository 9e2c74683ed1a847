"""The host's memory under cgroups, and the host tier's size."""

import math
import os
import resource
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from tandem import LLM, TandemError
from tandem.core.config import ServeConfig
from tandem.core.host_memory import HostMemory, host_memory
from tandem.core.step_budget import StepBudget
from tandem.core.step_costs import StepCostModel
from tandem.engine import host_tier_size
from tandem.engine.batch_limits import BatchLimits
from tandem.engine.host_tier_setup import make_host_tier
from tandem.engine.host_tier_size import GIB, asked_bytes, check_size, default_bytes
from tandem.engine.kv_cache.block_pool import BlockPool
from tandem.engine.setup import load_engine
from tandem.engine.spec_resolution import prepare_spec
from tandem.ops.device import CpuDevice, NotEnoughMemory

V2 = {"memory.max": 16 * GIB, "memory.current": 10 * GIB}
V1 = {"memory.limit_in_bytes": 16 * GIB, "memory.usage_in_bytes": 10 * GIB}
CACHE = f"anon 5\nfile {9 * GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n"
V1_CACHE = f"inactive_file 7\ntotal_inactive_file {3 * GIB}\n"


@pytest.mark.parametrize(
    ("cgroup", "groups", "free", "total"),
    [
        ("0::/a/b", {"a/b": V2 | {"memory.max": "max"}}, 100, 128),
        ("0::/", {"": V2}, 6, 16),
        ("0::/a:b/c", {"a:b": V2 | {"memory.stat": CACHE}, "a:b/c": {"memory.max": "max"}}, 9, 16),
        (
            "0::/a/b",
            {"a": V2 | {"memory.max": 20 * GIB}, "a/b": V2 | {"memory.current": 0}},
            10,
            16,
        ),
        ("4:memory:/docker/1\n1:cpu:/\n0::/", {"memory": V1 | {"memory.stat": V1_CACHE}}, 9, 16),
        ("4:memory:/a", {"memory/a": V1 | {"memory.limit_in_bytes": 2**63 - 4096}}, 100, 128),
        ("0::/", {"": V2 | {"memory.current": 17 * GIB}}, 0, 16),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(
    tmp_path, monkeypatch, cgroup, groups, free, total
):
    machine = SimpleNamespace(available=100 * GIB, total=128 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"{cgroup}\n")
    for group, files in groups.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_text(f"{content}\n")
    assert host_memory(tmp_path) == (free * GIB, total * GIB)


@pytest.fixture
def small_host(monkeypatch):
    monkeypatch.setattr(host_tier_size, "host_memory", lambda: HostMemory(100 * GIB, 128 * GIB))
    monkeypatch.setattr(host_tier_size, "locked_memory_limit", lambda: math.inf)


@pytest.mark.parametrize(
    ("free", "sizes"), [(950, [150] * 4), (600, [150, 150, 50, 0]), (200, [0] * 4)]
)
def test_by_default_a_hosts_ranks_get_equal_shares_as_long_as_enough_stays_free(
    monkeypatch, free, sizes
):
    taken = []
    monkeypatch.setattr(host_tier_size, "host_memory", lambda: HostMemory(free - sum(taken), 1000))
    for _ in sizes:
        taken.append(default_bytes(ranks=4))
    assert taken == sizes


def test_a_default_tier_that_cannot_be_had_is_left_out_with_a_warning(
    tiny_llama, monkeypatch, caplog
):
    def load(**settings):
        config = ServeConfig(model=str(tiny_llama), device="cpu", num_blocks=64, **settings)
        engine = load_engine(replace(prepare_spec(config), host_ranks=3))
        return engine.report({}).host_tier.blocks.total, engine.warning

    monkeypatch.setattr(host_tier_size, "host_memory", lambda: HostMemory(5 << 20, 5 << 20))
    assert load() == (32, None)  # of 32 KiB
    assert load(kv_offloading_size=0) == (0, None)
    monkeypatch.setattr(CpuDevice, "allocate_pinned", Mock(side_effect=NotEnoughMemory("no pages")))
    slots, warning = load()
    assert slots == 0 and "has no host tier" in warning
    assert "no host tier by default: no pages" in caplog.text


@pytest.mark.parametrize(("save_us", "shortest"), [(0.4, 0), (2.001, 6005), (100, 32768)])
def test_a_prompt_waits_for_saves_if_they_take_at_most_half_as_long_as_computing_it(
    save_us, shortest
):
    """A token takes 1 µs to compute, and 1 µs more for each 1,000 that it attends to."""
    costs = StepCostModel((1, 8192), (1e-6, 8192e-6), 0, 0, per_pair=1e-9, per_prompt_step=0)
    own = Mock(num_slots=8, time_save=lambda: 16 * save_us / 1e6)
    budget, limits = StepBudget(costs, 8192, 1, 1), BatchLimits(8, 32768, 8192, 16)
    tier = make_host_tier(BlockPool(8), own, None, budget, limits)
    assert tier.min_waiting_length == pytest.approx(shortest, abs=1)


@pytest.mark.usefixtures("small_host")
def test_a_size_past_the_hosts_memory_is_refused_with_both_figures():
    check_size(64, "cuda", 1, actors=2)
    with pytest.raises(TandemError, match=r"65 GiB for each of 2 actors, 130 .* 128\.0 GiB of mem"):
        check_size(65, "cuda", 1, actors=2)
    with pytest.raises(NotEnoughMemory, match=r"is 101 GiB, but .* 100\.0 GiB free"):
        asked_bytes(101, ranks=1, block_bytes=1)


def test_a_size_past_the_limit_on_locked_memory_is_refused_where_it_would_be_pinned():
    script = (
        "from tandem.engine.host_tier_size import check_size\n"
        "check_size(0.5, 'cpu', 1, 1); check_size(2**-15, 'cuda', 1, 1); print('allowed')\n"
        "check_size(0.5, 'cuda', 2, 1)"
    )
    without_capability = ["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)
    done = subprocess.run(
        [*without_capability, sys.executable, "-c", script],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_MEMLOCK, (1 << 16, 1 << 16)),
        capture_output=True,
        text=True,
    )
    assert done.stdout == "allowed\n"
    assert "is 0.5 GiB, 0.25 GiB a rank, but a process may lock only 64 KiB" in done.stderr


@pytest.mark.parametrize(
    ("size", "complaint"),
    [
        (1e6, r"is 1e\+06 GiB, but this host or its container has [\d,.]+ GiB of memory"),
        (1e-9, "but a block takes"),
        (-1, "--kv-offloading-size"),
        (math.nan, "--kv-offloading-size"),
    ],
)
def test_a_size_that_cannot_work_is_refused_at_start(tiny_llama, size, complaint):
    with pytest.raises(TandemError, match=complaint):
        LLM(tiny_llama, device="cpu", kv_offloading_size=size)
