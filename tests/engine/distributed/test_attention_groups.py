"""Expert parallelism and data-parallel attention in whole engines, against one rank."""

import random
from functools import partial
from itertools import count
from operator import itemgetter

import numpy as np
import pytest

from tandem import TandemError
from tandem.engine import setup
from tandem.engine.distributed.rank_group import RankGroup
from tandem.engine.engine import Engine
from tandem.models.loader.mtp_weights import save_head
from tests.engine.distributed.actors import Actor
from tests.engine.distributed.rank_cases import (
    GREEDY,
    IN_64S,
    MIXED,
    PROMPTS,
    THREADED,
    assert_close,
    assert_one_answer,
    count_used_blocks,
    forget_prefixes,
    layout,
)
from tests.helpers.agreement import TOLERANCE
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head
from tests.helpers.pangu_reference import Pangu
from tests.helpers.quantized.models import save_quantized_model
from tests.helpers.step_costs import small_budget
from tests.helpers.tiny_models import VOCAB, save_random_model
from tests.helpers.tiny_vision_models import build_request, random_picture, save_random_ernie_vl

MTP = {"speculative": "mtp", "adaptive_speculation": False}
BESIDE_MLP = {
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 72,
}
# The model, the layout, and the settings of both sides.
CASES = {
    "ernie4_5_moe, DP 2, a head": (("ernie4_5_moe", {"use_bias": True}), (1, 2, 0), MTP),
    "ernie4_5_moe, DP 4, wint4": (("ernie4_5_moe", IN_64S), (1, 4, 0), {"quantization": "wint4"}),
    "ernie4_5_moe, EP 2": (("ernie4_5_moe", {}), (2, 1, 0), {"speculative": "ngram"}),
    "qwen3_moe, DP 2, eagle3": (("qwen3_moe", {}), (1, 2, 0), {}),
    "ernie4_5_moe, EP 4, copies": (("ernie4_5_moe", {}), (4, 1, 4), {}),
    "deepseek_v3, DP 3, copies, a head": (("deepseek_v3", {}), (1, 3, 4), MTP),
    "deepseek_v3, DP 2, fp8, drafts that vary": (
        ("deepseek_v3", IN_64S),
        (1, 2, 0),
        {"quantization": "fp8", "kv_cache_dtype": "fp8", "speculative": "mtp"},
    ),
    "deepseek_v3, EP 2": (("deepseek_v3", {}), (2, 1, 0), {}),
    "deepseek_v3, TP 2, DP 2, a head": (("deepseek_v3", {}), (2, 2, 0), MTP),
    "pangu_ultra_moe, DP 2, a head": (("pangu_ultra_moe", {}), (1, 2, 0), MTP),
    "gpt_oss, DP 2, steps sized by time": (("gpt_oss", {}), (1, 2, 0), {"target_itl_ms": 5}),
    "gemma4, experts beside an MLP, DP 2": (("gemma4_text", BESIDE_MLP), (1, 2, 2), {}),
    "gemma4, experts beside an MLP, EP 2": (("gemma4_text", BESIDE_MLP), (2, 1, 0), {}),
    "ernie4_5_moe, DP 2, preempted, a host tier": (
        ("ernie4_5_moe", {}),
        (1, 2, 0),
        {"num_blocks": 9, "kv_cache_ratio": 1, "kv_offloading_size": 0.01},
    ),
    "qwen3_next, TP 2, DP 2": (
        ("qwen3_next", {}),
        (2, 2, 0),
        {"speculative": "ngram", "num_blocks": 512},
    ),
}


def save_model(folder, family, overrides, has_head=False):
    is_pangu = family == "pangu_ultra_moe"
    (Pangu if is_pangu else partial(save_random_model, family=family))(folder, **overrides)
    if has_head and not is_pangu:
        save_head(folder, random_head(folder), np.arange(VOCAB, dtype=np.int32))
    return add_tokenizer(folder)


@pytest.mark.parametrize("name", CASES)
def test_a_layout_agrees_with_one_rank_whichever_group_gets_a_request(tmp_path, name):
    model, (tensor, data, redundant), settings = CASES[name]
    save_model(tmp_path, *model, has_head=settings.get("speculative") == "mtp")
    settings = add_eagle3(tmp_path) if "eagle3" in name else settings
    with Actor(tmp_path, **THREADED | settings) as whole:
        expected = whole.generate(PROMPTS, MIXED, [0] * 5)
    with Actor(tmp_path, **layout(tensor, data, redundant), **THREADED | settings) as actor:
        answers = assert_one_answer(actor, data)
        if "preempted" in name:
            assert all(actor.ask(lambda engine: engine.scheduler.counters.preemptions))
    if tensor == 1:
        assert answers == expected
    assert_close(answers, expected, TOLERANCE["cpu"])


@pytest.mark.parametrize(
    ("family", "format", "sizes"),
    [
        ("deepseek_v3", "fp8-block", (1, 2, 2)),
        ("ernie4_5_moe", "gptq-act-order", (1, 4)),
        ("qwen3_moe", "awq", (2, 2)),
    ],
)
def test_a_quantized_checkpoint_agrees_with_one_rank(tmp_path, family, format, sizes):
    save_quantized_model(tmp_path, family, format)
    with Actor(tmp_path, **THREADED) as whole:
        expected = whole.generate(PROMPTS, [GREEDY] * 5, [0] * 5)
    with Actor(tmp_path, **layout(*sizes), **THREADED) as actor:
        answers = actor.generate(PROMPTS, [GREEDY] * 5, [0, 1, 1, 0, 1])
    assert_close(answers, expected, TOLERANCE["cpu"] if sizes[0] > 1 else 0)


def test_groups_without_pictures_serve_the_vision_experts(tmp_path):
    save_random_ernie_vl(tmp_path)
    picture = random_picture(np.random.default_rng(0), 1, 4, 5)
    prompts = [[9, 10, picture, 11], PROMPTS[4], [*PROMPTS[3], picture], PROMPTS[1]]
    requests = [build_request(parts, seed=1, max_tokens=9) for parts in prompts]
    with Actor(tmp_path, **THREADED) as whole:
        expected = whole.run(requests, [0] * 4)
    with Actor(tmp_path, **layout(1, 4), **THREADED) as actor:
        assert actor.run(requests, [0, 1, 2, 2]) == expected
        assert [(1, 1) in counts for counts in actor.ask(Engine.expert_tokens)] == [1, 0, 1, 0]


def test_groups_that_run_ahead_with_other_draft_lengths_keep_one_answer(tmp_path):
    """As on a GPU, each launches a step before it reads the last. The lengths change each step."""
    save_model(tmp_path, "deepseek_v3", {}, has_head=True)
    widths = set()

    def vary(engine):
        rng, launch = random.Random(next(seeds)), engine.runner.launch
        engine.overlap = True
        engine.scheduler._draft_tracker.choose_length = lambda _: rng.choice([0, 1, 2, 2, 2])
        engine.runner.launch = lambda pool, step: widths.add(step.width) or launch(pool, step)

    with Actor(tmp_path, **THREADED) as whole:
        expected, seeds = whole.generate(PROMPTS, MIXED, [0] * 5), count()
    with Actor(tmp_path, **layout(1, 3, 1), **MTP, **THREADED) as actor:
        actor.ask(vary)
        assert assert_one_answer(actor, 3) == expected
        plain = itemgetter(0, 2, 3)  # steps with a grammar do not run ahead, and are most of those
        assert actor.generate(plain(PROMPTS), plain(MIXED), [0, 1, 2]) == list(plain(expected))
        assert not any(actor.ask(count_used_blocks))
    assert widths == {1, 2, 3}


def test_all_groups_replay_the_same_graph_or_none(tmp_path):
    """NCCL requires it, though neither the CPU's collectives nor their results would show it."""
    save_model(tmp_path, "deepseek_v3", {}, has_head=True)

    def watch(engine):
        runner, log = engine.runner, []
        for name in "_graphs", "_forward_graphs":
            for key, replay in (graphs := getattr(runner, name)).items():
                graphs[key] = lambda used=(name, key), replay=replay: log.append(used) or replay()
        forward = runner._forward
        runner._forward = lambda *arguments: log.append(("eager",)) or forward(*arguments)
        return log

    prompts, params = [*PROMPTS, *PROMPTS[:3]], [*MIXED, *[GREEDY] * 3]
    with Actor(tmp_path, **layout(1, 3, 1), **MTP, **THREADED) as actor:
        logs = actor.ask(watch)
        actor.generate(prompts, params, [0, 0, 1, 1, 1, 0, 0, 1])
        actor.generate([PROMPTS[0], PROMPTS[1][:2]], [GREEDY] * 2, [0, 1])
        actor.ask(id)  # once the idle group has ended its last step
    assert logs[0] == logs[1] == logs[2]
    assert {kind for kind, *_ in logs[0]} == {"_graphs", "_forward_graphs", "eager"}


def test_ranks_with_other_kernels_are_refused_before_they_load(tmp_path, monkeypatch):
    save_model(tmp_path, "ernie4_5_moe", {})
    join = RankGroup.join

    def join_as_other_kinds(ranks, device):
        device.variant = f"kind-{ranks.group}"
        join(ranks, device)

    monkeypatch.setattr(RankGroup, "join", join_as_other_kinds)
    monkeypatch.setattr(setup, "load_runner", None)
    with pytest.raises(TandemError, match=r"different kernels \(kind-0 on 127.0.0.1, kind-1 on"):
        Actor(tmp_path, **layout(1, 2), **THREADED)


def test_a_prompt_is_cut_short_for_another_groups_stream(tmp_path):
    save_model(tmp_path, "ernie4_5_moe", {})
    chunks, stream = [], GREEDY.model_copy(update={"max_tokens": 200})

    def watch(engine):
        launch = engine.runner.launch

        def watched(pool, step):
            chunks.extend((n, step.shared.decodes) for _, n in step.entries[step.decodes :])
            return launch(pool, step)

        engine.runner.launch = watched
        engine.scheduler.step_budget = small_budget(40, target=0.025)
        engine.timer.end = id  # or measured steps would correct it

    with Actor(tmp_path, **layout(1, 2), **THREADED) as actor:
        actor.ask(watch)
        actor.generate(PROMPTS[4:], [GREEDY], [1])
        assert max(chunks) == (40, 0)
        actor.ask(forget_prefixes)
        chunks.clear()
        actor.generate([PROMPTS[0], PROMPTS[4]], [stream, GREEDY], [0, 1])
    beside_stream = [tokens for tokens, decodes in chunks if decodes][1:]  # once it knows of it
    assert beside_stream and max(beside_stream) <= 15  # 10 ms, and 1 ms for each token


def test_counts_match_one_ranks_and_place_copies_that_change_no_bit(tmp_path):
    """One rank runs its last layer's experts only for sampled tokens, so the first are compared."""
    save_model(tmp_path, "deepseek_v3", {"num_hidden_layers": 3})
    settings, groups = layout(2, 2, 4) | THREADED | {"target_itl_ms": 1000}, [0, 1, 1, 0, 1]
    with Actor(tmp_path, **THREADED) as whole:
        whole.generate(PROMPTS, [GREEDY] * 5, [0] * 5)
        [expected] = whole.ask(Engine.expert_tokens)
    with Actor(tmp_path, **settings) as actor:
        answers = actor.generate(PROMPTS, [GREEDY] * 5, groups)
        first, second = actor.ask(Engine.expert_tokens)
    tokens = {key: first[key] + second[key] for key in first}
    top_k, ran = actor.spec.architecture.experts.top_k, sum(len(p) + 11 for p in PROMPTS)
    assert {int(each.sum()) for each in tokens.values()} == {top_k * ran}
    assert tokens[min(tokens)].tolist() == expected[min(tokens)].tolist()
    with Actor(tmp_path, tokens, **settings) as placed:
        assert placed.generate(PROMPTS, [GREEDY] * 5, groups) == answers


def test_a_group_that_ends_ends_the_others_steps(tmp_path):
    save_model(tmp_path, "ernie4_5_moe", {})
    with Actor(tmp_path, **layout(1, 2), **THREADED) as actor:
        actor.stop_group(1)
        with pytest.raises(TandemError, match="rank 1 has died"):
            actor.generate(PROMPTS, MIXED, [0] * 5)
