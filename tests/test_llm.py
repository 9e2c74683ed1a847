"""`LLM`, the offline interface: its prompts, its errors, and Ctrl-C."""

import gc
import io
import json
import shutil
import signal
import subprocess
import sys
import weakref

import jsonschema
import numpy as np
import psutil
import pytest

from tandem import LLM, RequestError, SamplingParams, TandemError
from tandem.ops.kernels import Kernels
from tests.helpers.chat_tokenizer import WEATHER, add_tokenizer, tool
from tests.helpers.tiny_models import EOS, VOCAB

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, device="cpu", num_blocks=8)


def tokens(llm, prompt, **fields):
    return llm.generate(prompt, SamplingParams(**dict(GREEDY) | fields))[0].outputs[0].token_ids


def test_prompts_come_in_several_forms(llm):
    results = llm.generate([[5, 6], np.array([5, 6]), {"prompt_token_ids": (5, 6)}], GREEDY)
    assert results == llm.generate([5, 6], GREEDY) * 3
    assert llm.generate([]) == []


@pytest.mark.parametrize(("young", "is_raised"), [(700, True), (0, False), (10**6, False)])
def test_the_garbage_collector_runs_less_often_only_during_a_call(
    llm, monkeypatch, young, is_raised
):
    before, step, during = gc.get_threshold(), llm._engine.step, []
    monkeypatch.setattr(llm._engine, "step", lambda: during.append(gc.get_threshold()) or step())
    gc.set_threshold(young, 11, 12)
    try:
        tokens(llm, [9])
        assert gc.get_threshold() == (young, 11, 12)
    finally:
        gc.set_threshold(*before)
    assert set(during) == {(50_000 if is_raised else young, 11, 12)}


def test_unseeded_requests_differ_and_do_not_disturb_a_seeded_one(llm):
    seeded, unseeded = SamplingParams(seed=-7, ignore_eos=True), SamplingParams(ignore_eos=True)
    first, second, third = llm.generate([[1]] * 3, [unseeded, seeded, unseeded])
    assert second == llm.generate([1], seeded)[0]
    assert first != third


def test_stop_tokens_and_sequences_end_the_output_and_are_kept(llm):
    free = tokens(llm, [9], repetition_penalty=50)
    assert tokens(llm, [9], repetition_penalty=50, stop_token_ids=[free[4]]) == free[:5]
    assert tokens(llm, [9], repetition_penalty=50, stop_token_sequences=[free[2:6]]) == free[:6]
    assert len(tokens(llm, [9], stop_token_ids=[7], logit_bias={7: 100}, min_tokens=3)) == 4


def test_only_allowed_tokens_are_sampled_and_the_end_token_only_if_listed(llm):
    eager = {"temperature": 2, "seed": 0, "max_tokens": 40, "logit_bias": {EOS: 100}}
    eager["ignore_eos"] = False
    output = tokens(llm, [5], allowed_token_ids=[31, 32, VOCAB - 1], **eager)
    assert len(output) == 40 and set(output) == {31, 32, VOCAB - 1}
    assert tokens(llm, [5], allowed_token_ids=[31, EOS], min_tokens=2, **eager) == [31, 31, EOS]
    params = [SamplingParams(seed=1, allowed_token_ids=ids) for ids in (None, range(VOCAB))]
    free, with_all = llm.generate([[5], [5]], params)
    assert free == with_all


def test_a_truncated_prompt_gives_the_answer_of_what_is_left(llm):
    cut = SamplingParams(**dict(GREEDY) | {"truncate_prompt_tokens": 3})
    assert llm.generate([9] * 500 + [5, 6], cut) == llm.generate([9, 5, 6], GREEDY)


def test_with_no_max_tokens_the_output_fills_the_pool(llm):
    assert len(tokens(llm, [3] * 100, max_tokens=None)) == 8 * 16 - 100


@pytest.mark.parametrize(
    ("prompt", "fields", "field"),
    [
        ([], {}, "prompt"),
        ([VOCAB], {}, "prompt"),
        ([-1], {}, "prompt"),
        ([1.5], {}, "prompt"),
        ([1] * 128, {}, "prompt"),
        ("text without a tokenizer", {}, "prompt"),
        ([1], {"stop": "x"}, "stop"),
        ([1], {"max_tokens": 128}, "max_tokens"),
        ([1], {"min_tokens": 17}, "min_tokens"),
        ([1], {"allowed_token_ids": [1, VOCAB]}, "allowed_token_ids"),
        (
            [1],
            {"allowed_token_ids": [1], "structured_outputs": {"regex": "a"}},
            "allowed_token_ids",
        ),
        ([1], {"logit_bias": {VOCAB: 1}}, "logit_bias"),
        ([1], {"stop_token_ids": [2**40]}, "stop_token_ids"),
        ([1], {"stop_token_sequences": [[1, VOCAB]]}, "stop_token_sequences"),
        ([1], {"bad_token_sequences": [[-1]]}, "bad_token_sequences"),
    ],
)
def test_a_bad_request_is_refused_by_field_before_anything_runs(llm, prompt, fields, field):
    before = llm._engine.report({})
    with pytest.raises(RequestError, match=field) as refusal:
        llm.generate([[1, 2], prompt], [GREEDY, SamplingParams(**fields)])
    assert refusal.value.field == field
    assert llm._engine.report({}) == before


@pytest.mark.usefixtures("interruptible")
def test_ctrl_c_inside_a_step_leaves_later_answers_right(llm, monkeypatch):
    expected, sample = tokens(llm, [4, 5]), Kernels.sample
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Kernels, "sample", lambda *a: (signal.raise_signal(signal.SIGINT), sample(*a))
        )
        tokens(llm, [6, 7])
    assert llm._engine.report({}).blocks.used == 0
    assert tokens(llm, [4, 5]) == expected


def test_an_engine_that_failed_inside_a_step_refuses_further_calls(tiny_llama, monkeypatch):
    llm = LLM(tiny_llama, device="cpu", num_blocks=8)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Kernels, "sample", lambda *_: 1 / 0)
        tokens(llm, [6, 7])
    with pytest.raises(TandemError, match="make a new LLM"):
        tokens(llm, [6, 7])


@pytest.mark.parametrize("value", [[1] * 10**6, [["x"] * 10**6]])
def test_a_huge_field_gives_one_error_and_not_one_per_item(value):
    with pytest.raises(ValueError, match=r"^1 validation error"):
        SamplingParams(bad_token_sequences=value)


def test_an_error_in_a_batch_names_the_prompt_at_fault(tiny_llama):
    with pytest.raises(RequestError, match=r"token id 999999.* \(in prompts\[2\]\)$"):
        LLM(tiny_llama, num_blocks=8).generate([[1], [2], [999_999]])


def test_a_pool_larger_than_memory_is_refused(tiny_llama):
    with pytest.raises(TandemError, match="--num-blocks 10000000000 takes") as refusal:
        LLM(tiny_llama, num_blocks=10**10)
    assert type(refusal.value) is TandemError  # an update would drain old actors for it in vain


def test_dummy_weights_are_the_same_in_another_process_which_imports_no_ray(tiny_llama, backend):
    script = f"""
import sys
from tandem import LLM, SamplingParams
llm = LLM({str(tiny_llama)!r}, load_format="dummy", device="cpu", num_blocks=8)
print(llm.generate([1, 2], SamplingParams(seed=0)))
print([name for name in ("ray", "paddle", "torch") if name in sys.modules])
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    here = LLM(tiny_llama, load_format="dummy", device="cpu", num_blocks=8)
    assert lines == [str(here.generate([1, 2], SamplingParams(seed=0))), str([backend.library])]


def test_n_gives_the_answers_of_the_next_seeds_and_runs_the_prompt_once(llm):
    prompt, counters = [*range(100, 140)], llm._engine.scheduler.counters
    before = counters.prefill_tokens
    [result] = llm.generate(prompt, SamplingParams(n=3, seed=5, prompt_logprobs=0))
    assert counters.prefill_tokens - before == 40 + 2 * 8 and len(result.prompt_logprobs) == 39
    alone = llm.generate([prompt] * 3, [SamplingParams(seed=seed) for seed in (5, 6, 7)])
    assert result.outputs == [each.outputs[0] for each in alone]
    assert [output.index for output in result.outputs] == [0, 1, 2]


def test_reset_prefix_cache_empties_it(llm):
    prompt = [*range(200, 240)]
    llm.generate(prompt, GREEDY)
    assert llm.generate(prompt, GREEDY)[0].num_cached_tokens == 32
    assert llm.reset_prefix_cache() and not llm.generate(prompt, GREEDY)[0].num_cached_tokens


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("use_tqdm", [None, False, True])
def test_the_progress_bar_shows_at_a_terminal_or_on_request(
    llm, monkeypatch, is_terminal, use_tqdm
):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty = lambda: is_terminal
    llm.generate([[1], [2]], GREEDY.model_copy(update={"n": 2}), use_tqdm=use_tqdm)
    is_shown = is_terminal if use_tqdm is None else use_tqdm
    assert ("4/4" in stderr.getvalue() and "48 tokens" in stderr.getvalue()) == is_shown
    assert is_shown or not stderr.getvalue()


def test_an_error_of_the_callers_progress_bar_leaves_it_usable(llm):
    before = llm.generate([[1], [2]], GREEDY)
    with pytest.raises(AttributeError, match="set_postfix_str"):
        llm.generate([[1], [2]], GREEDY, use_tqdm=lambda **_: io.StringIO())
    assert llm.generate([[1], [2]], GREEDY) == before


def test_a_chat_with_tools_gives_their_calls(tiny_llama, tmp_path):
    folder = add_tokenizer(shutil.copytree(tiny_llama, tmp_path / "chat"))
    llm, tools = LLM(folder, device="cpu", num_blocks=64), [tool("weather", WEATHER, strict=True)]
    chat, params = [{"role": "user", "content": "Oslo?"}], SamplingParams(seed=0, max_tokens=150)
    params = params.model_copy(update={"logit_bias": {EOS: 100}, "enable_thinking": False})
    [result] = llm.chat(chat, params, tools=tools, tool_choice="required")
    [output] = result.outputs
    assert "weather" in llm._renderer.tokenizer.decode(result.prompt_token_ids)
    assert (output.finish_reason, output.text) == ("tool_calls", "")
    assert [call.name for call in output.tool_calls] == ["weather"]
    jsonschema.validate(json.loads(output.tool_calls[0].arguments), WEATHER)
    with pytest.raises(RequestError, match="tools needs 'function'"):
        llm.chat(chat, params, tools=[{"name": "weather"}])


def test_close_frees_the_engine_and_ends_the_other_ranks(tiny_llama):
    before = set(psutil.Process().children())
    with LLM(tiny_llama, device="cpu", num_blocks=8, tensor_parallel_size=2) as llm:
        pool, ranks = weakref.ref(llm._engine.pool), set(psutil.Process().children()) - before
        assert tokens(llm, [5]) and len(ranks) == 1
    assert pool() is None and not psutil.wait_procs(ranks, timeout=20)[1]
    llm.close()
    with pytest.raises(TandemError, match="closed"):
        llm.generate([5])
