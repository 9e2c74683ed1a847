"""New weights in a running engine, and its sleep: answers are a fresh start's, bit for bit."""

import shutil
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem import LLM, SamplingParams, TandemError
from tandem.engine.reload import locate_checkpoint, spec_for
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.mtp_weights import save_head
from tandem.ops.device import NotEnoughMemory
from tests.engine.distributed.actors import Actor
from tests.engine.distributed.rank_cases import IN_64S, THREADED
from tests.engine.simulation import run_alone
from tests.helpers.adapters import request_for, save_adapter
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import random_head
from tests.helpers.quantized.models import save_quantized_model
from tests.helpers.tiny_models import SMALL_GEMMA4, VOCAB, edit_json, save_random_model
from tests.helpers.tiny_vision_models import (
    sample_requests,
    save_random_vision_model,
    tiny_vision_settings,
)
from tests.models.loader.test_sharding import follower_pools  # noqa: F401

WEIGHTS = "model.safetensors"
DOWN = "model.layers.1.mlp.down_proj.weight"
PROMPTS = [[*range(20, 90)], [5]]
PARAMS = SamplingParams(seed=3, max_tokens=20, ignore_eos=True)
LARGE = {"hidden_size": 1024, "intermediate_size": 4096}  # so that a GPU's sleep frees its matrices
# The family and its settings, and the engine's.
MODELS = {
    "llama": ("llama", {"attention_bias": True}, {}),
    "tied": ("llama", {"tie_word_embeddings": True}, {}),
    "wint4": ("llama", IN_64S, {"quantization": "wint4"}),
    "fp8 with offsets in its norms": ("gemma3_text", {}, {"quantization": "fp8"}),
    "fused in the files": ("phi3", {}, {}),
    "experts": ("ernie4_5_moe", {}, {}),
    "transposed experts": ("gpt_oss", {}, {}),
    "latent attention": ("deepseek_v3", {}, {}),
    "recurrent": ("qwen3_next", {}, {}),
    "per-layer embeddings": ("gemma4_text", SMALL_GEMMA4, {}),
}


@pytest.fixture
def start(backend):
    def start(folder, **settings):
        defaults = {"device": backend.device, "deterministic": True, "num_blocks": 700}
        return LLM(folder, **defaults | {"max_num_seqs": 4} | settings)

    return start


def trained(folder, target, seed=1):
    """A copy in which every float differs, and each column of a matrix in its own way."""
    shutil.copytree(folder, target, ignore=lambda *_: [target.name], dirs_exist_ok=True)
    torch.manual_seed(seed)
    tensors = load_file(target / WEIGHTS)
    for name, values in tensors.items():
        if values.dtype in (torch.float32, torch.float16, torch.bfloat16):
            factors = (0.5 + torch.rand(values.shape[-1:])) * (0.9 + 0.2 * torch.rand(values.shape))
            tensors[name] = (values * factors).to(values.dtype)
    save_file(tensors, target / WEIGHTS)
    return target


def answers(llm, **options):
    return llm.generate(PROMPTS, PARAMS, **options)


def tensors_of(folder, llm):
    """On the engine's own device."""
    return load_file(folder / WEIGHTS, llm._engine.pool.device.name)


@pytest.mark.parametrize("name", MODELS)
def test_an_update_gives_a_fresh_starts_answers(tmp_path, start, name, monkeypatch):
    family, overrides, settings = MODELS[name]
    save_random_model(tmp_path, family, **overrides)
    new, llm = trained(tmp_path, tmp_path / "new"), start(tmp_path, **settings)
    before, expected = answers(llm), answers(start(new, **settings))
    monkeypatch.setattr(llm._engine.pool.device, "record", pytest.fail)
    assert llm.update_weights(new) == 1
    assert answers(llm) == expected != before
    assert llm.update_weights(tensors_of(tmp_path, llm)) == 2
    assert answers(llm) == before and answers(llm)[0].weight_version == 2


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_5_text", "phi3"])
def test_a_trainers_state_dict_loads_and_its_samples_are_scored_alike(tmp_path, start, family):
    model = save_random_model(tmp_path, family, tie_word_embeddings=family == "llama")
    expected, llm = answers(start(tmp_path)), start(tmp_path, load_format="dummy")
    llm.update_weights(model.to(llm._engine.pool.device.name).state_dict(keep_vars=True))
    assert answers(llm) == expected
    for result in expected:
        prompt, output = result.prompt_token_ids, result.outputs[0]
        scoring = SamplingParams(max_tokens=1, prompt_logprobs=0)
        [scored] = llm.generate(prompt + output.token_ids, scoring)
        assert [s for s, _ in scored.prompt_logprobs[len(prompt) - 1 :]] == output.token_logprobs


def test_tensors_may_be_of_any_library_type_and_strides(tiny_llama, start):
    llm, tensors = start(tiny_llama), load_file(tiny_llama / WEIGHTS)
    expected, own = answers(llm), llm._engine.pool.device
    forms = [
        lambda x: x.numpy(),
        lambda x: x.numpy()[::-1].copy()[::-1],
        lambda x: x.to(own.name).t().contiguous().t(),
        lambda x: x.to(own.name).bfloat16(),
        lambda x: torch.cat([x, x]).to(own.name)[len(x) :].requires_grad_(),
        lambda x: own.library.from_numpy(x.numpy()),
    ]
    for form in forms:
        llm.update_weights({name: 2 * values for name, values in tensors.items()})
        llm.update_weights((name, form(values)) for name, values in tensors.items())
        assert answers(llm) == expected


@pytest.mark.parametrize("format", ["fp8-block", "gptq-act-order"])
def test_a_quantized_checkpoint_takes_another_of_its_format(tmp_path, start, format):
    save_quantized_model(old := tmp_path / "old", "llama", format)
    new, llm = trained(old, tmp_path / "new"), start(old)
    before = answers(llm)
    llm.update_weights(new)
    assert answers(llm) == answers(start(new)) != before
    llm.update_weights(tensors_of(old, llm))
    assert answers(llm) == before
    if format == "gptq-act-order":
        name, tensors = DOWN.replace("weight", "g_idx"), tensors_of(old, llm)
        with pytest.raises(TandemError, match=r"down_proj\.weight has its inputs in other groups"):
            llm.update_weights(tensors | {name: tensors[name].flip(0)})


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4_unified"])
def test_a_vision_towers_weights_and_its_cache_are_replaced_too(tmp_path, start, family):
    requests = sample_requests(save_random_vision_model(tmp_path, tiny_vision_settings(family)))
    new = trained(tmp_path, tmp_path / "new")
    before = run_alone((llm := start(tmp_path))._engine, requests)
    llm.update_weights(new)
    assert run_alone(llm._engine, requests) == run_alone(start(new)._engine, requests) != before


def test_the_mtp_head_comes_from_the_new_checkpoint(tmp_path, start):
    save_random_model(tmp_path, "llama")
    head, new = random_head(tmp_path), trained(tmp_path, tmp_path / "new")
    save_head(tmp_path, head, np.arange(0, VOCAB, 2, dtype=np.int32))
    llm = start(tmp_path, speculative="mtp")
    with pytest.raises(TandemError, match="has no MTP head"):
        llm.update_weights(new)
    save_head(new, head, np.arange(1, VOCAB, 2, dtype=np.int32))
    with pytest.raises(TandemError, match="drafts other tokens"):
        llm.update_weights(new)
    save_head(new, {n: -x for n, x in head.items()}, np.arange(0, VOCAB, 2, dtype=np.int32))
    llm.update_weights(new)
    fresh = start(new, speculative="mtp")
    assert all_bytes(llm) == all_bytes(fresh) and answers(llm) == answers(fresh)


def test_an_eagle3_head_is_read_again_from_its_own_folder(tmp_path, start):
    save_random_model(tmp_path, "llama")
    new, settings = trained(tmp_path, tmp_path / "new"), add_eagle3(tmp_path)
    llm, head = start(tmp_path, **settings), settings["mtp_weights"]
    edit(head, **{"embed_tokens.weight": torch.ones(VOCAB, 128)})
    with pytest.raises(TandemError, match="the head has other tensors"):
        llm.update_weights(new)
    add_eagle3(tmp_path, aux_layers=(1, 2))
    with pytest.raises(TandemError, match="is not the one that Tandem started with"):
        llm.update_weights(new)
    add_eagle3(tmp_path)
    shutil.copy(trained(head, tmp_path / "retrained") / WEIGHTS, head)
    llm.sleep(2)
    llm.update_weights(new)
    llm.sleep()
    llm.wake_up()
    fresh = start(new, **settings)
    assert all_bytes(llm) == all_bytes(fresh) and answers(llm) == answers(fresh)
    assert llm.draft_counts() == fresh.draft_counts()


def all_bytes(llm):
    engine = llm._engine
    return [engine.pool.device.fetch(each).tobytes() for each in engine.runner.weights.tensors]


def edit(folder, **changes):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / WEIGHTS)


DAMAGE = {
    "NaN": lambda f: edit(f, **{DOWN: torch.full((128, 200), torch.nan)}),
    f"lacks {DOWN}": lambda f: edit(f, **{DOWN: None}),
    "implies no such tensor": lambda f: edit(f, **{"score.weight": torch.ones(2, 128)}),
    "lm_head.weight is no longer": lambda f: edit(f, **{"lm_head.weight": torch.ones(VOCAB, 128)}),
    "rms_norm_eps": lambda f: edit_json(f / "config.json", rms_norm_eps=0.1),
    "is damaged": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]),
    "there is no folder": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
@pytest.mark.parametrize("blocks", [8, 700])  # the backup lies on the host, or in the pool
def test_after_bad_weights_the_old_ones_serve(tmp_path, start, message, blocks):
    save_random_model(tmp_path, "llama", tie_word_embeddings=True)
    llm, new = start(tmp_path, num_blocks=blocks), trained(tmp_path, tmp_path / "new")
    before = answers(llm)
    DAMAGE[message](new)
    has_tensors = message in list(DAMAGE)[:4]
    for bad in [new, *([tensors_of(new, llm)] if has_tensors else [])]:
        with pytest.raises(TandemError, match=message):
            llm.update_weights(bad)
        assert answers(llm) == before and llm.weight_version == 0


def test_a_file_that_is_written_during_the_load_is_refused(
    tiny_llama, tmp_path, start, monkeypatch
):
    llm, new, run_again = start(tiny_llama), trained(tiny_llama, tmp_path), LoadQueue.run_again
    before = answers(llm)
    monkeypatch.setattr(
        LoadQueue, "run_again", lambda q: run_again(q) or trained(tiny_llama, new, 2)
    )
    with pytest.raises(TandemError, match="changed"):
        llm.update_weights(new)
    assert answers(llm) == before


def test_what_is_no_tensor_is_named(tiny_llama, start):
    llm, tensors = start(tiny_llama), load_file(tiny_llama / WEIGHTS)
    for bad, message in ([1.0], "is a list"), (tensors[DOWN].double(), "is float64"):
        with pytest.raises(TandemError, match=f"down_proj.weight'? {message}"):
            llm.update_weights(tensors | {DOWN: bad})
    with pytest.raises(TandemError, match="twice"):
        llm.update_weights([*tensors.items(), (DOWN, tensors[DOWN])])
    for unnamed in torch.nn.Linear(2, 2), tensors.values():
        with pytest.raises(TandemError, match="tensors with names"):
            llm.update_weights(unnamed)

    (freed := torch.zeros(129, 200)[1:]).untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(TandemError, match="sharded or freed"):
        llm.update_weights(tensors | {DOWN: freed})
    buffer = torch.zeros(max(values.numel() for values in tensors.values()))
    with pytest.raises(TandemError, match="share their memory"):
        llm.update_weights((n, buffer[: x.numel()].view_as(x).copy_(x)) for n, x in tensors.items())
    before = answers(llm)
    llm.update_weights({f"module._orig_mod.{name}": values for name, values in tensors.items()})
    assert answers(llm) == before


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize("name", ["llama", "tied", "latent attention"])
def test_all_ranks_take_an_update_or_none_does(tmp_path, name):
    family, overrides, _ = MODELS[name]
    save_random_model(tmp_path, family, **overrides)
    start = partial(LLM, **THREADED | {"tensor_parallel_size": 2})
    llm, new = start(tmp_path), trained(tmp_path, tmp_path / "new")
    before, bad = answers(llm), tensors_of(new, llm)
    bad["model.layers.0.mlp.up_proj.weight"][-1, 0] = torch.inf  # in the second rank's share
    with pytest.raises(TandemError, match=r"up_proj.*infinite"):
        llm.update_weights(bad)
    assert answers(llm) == before
    llm.update_weights(new)
    assert answers(llm) == answers(start(new)) != before
    llm.sleep(2)
    llm.update_weights(tensors_of(tmp_path, llm))
    llm.sleep()
    llm.wake_up()
    assert answers(llm) == before


def test_attention_groups_update_together_and_get_a_fresh_starts_digest(tmp_path):
    save_random_model(tmp_path, "qwen3_moe")
    new, layout = trained(tmp_path, tmp_path / "new"), THREADED | {"data_parallel_size": 2}
    with Actor(tmp_path, **layout) as actor, Actor(new, **layout) as fresh:
        run = partial(Actor.generate, prompts=PROMPTS, params=[PARAMS] * 2, groups=[0, 1])
        before = run(actor)

        def update(engine):
            digests = engine.weights.load(
                spec_for(locate_checkpoint(str(new), actor.spec), actor.spec)
            )
            engine.weights.settle(keeps_new=True)
            return digests.weights

        assert actor.ask(update) == fresh.ask(lambda engine: engine.fingerprint.weights)
        assert run(actor) == run(fresh) != before


def used_bytes(llm):
    device = llm._engine.pool.device
    return -device.memory()[0] if device.gpu else psutil.Process().memory_info().rss


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleep_frees_memory_and_changes_no_answer(tmp_path, start, level):
    base = save_random_model(tmp_path, "llama", **LARGE)
    save_adapter(tmp_path / "adapter", base)
    llm = start(tmp_path, enable_lora=True, num_blocks=4096)
    run = partial(answers, llm, lora_request=[request_for(tmp_path / "adapter"), None])
    before, pool = run(), llm._engine.pool
    pool.device.clear(pool.memory.address, pool.size)  # the CPU's pages count once they are written
    freed = pool.size + (50e6 if level == 2 or pool.device.gpu else 0)
    for _ in range(2):
        awake = used_bytes(llm)
        llm.sleep(level)
        assert llm.is_sleeping() and awake - used_bytes(llm) > 0.9 * freed
        with pytest.raises(TandemError, match="asleep; call wake_up"):
            run()
        llm.wake_up(tags=["weights"])
        llm.wake_up()
        assert run() == before and llm.weight_version == 0
        pool.device.clear(pool.memory.address, pool.size)


def test_a_sleeping_engine_takes_new_weights_and_outlasts_bad_ones(tmp_path, start, monkeypatch):
    save_random_model(tmp_path, "llama", **LARGE)
    llm, new = start(tmp_path), trained(tmp_path, tmp_path / "new")
    before, good = answers(llm), tensors_of(new, llm)
    llm.sleep()
    with pytest.raises(TandemError, match="NaN"):
        llm.update_weights(good | {DOWN: good[DOWN] * torch.nan})
    with monkeypatch.context() as patch, pytest.raises(NotEnoughMemory):
        patch.setattr(llm._engine.pool.device, "reacquire", lambda *_: raise_(NotEnoughMemory()))
        llm.wake_up()
    assert llm.is_sleeping()
    llm.wake_up()
    assert answers(llm) == before

    llm.sleep()
    llm.update_weights(good)
    expected = answers(start(new))
    assert answers(llm) == expected
    llm.sleep(2)
    llm.wake_up()  # as a trainer does that is about to send its weights
    with pytest.raises(TandemError, match="call update_weights"):
        answers(llm)
    llm.update_weights(good)
    assert answers(llm) == expected


def raise_(error):
    raise error
