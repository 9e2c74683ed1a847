"""The speculation benchmarks, on a small model."""

from dataclasses import replace

import pytest

from benchmarks.common.models import SMALL_LLAMA
from benchmarks.speculation import forced_acceptance, speedup
from tandem import LLM
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.mtp_heads import save_predictable_model


def test_the_forced_output_gives_two_and_a_half_tokens_a_step(monkeypatch):
    monkeypatch.setattr(forced_acceptance, "RUNS", 1)
    model = SMALL_LLAMA | {"num_hidden_layers": 7, "hidden_size": 64, "intermediate_size": 64}
    results = forced_acceptance.measure(model, "cpu", draft_vocab=500)
    assert results["off"][1] == 1
    assert results["eagle3, always 3 drafts"][1] == pytest.approx(2.5, abs=0.02)


def test_the_engines_of_a_pair_take_turns_to_go_first(tmp_path, monkeypatch):
    save_predictable_model(tmp_path, noise=0)
    llm, off = (LLM(add_tokenizer(tmp_path), device="cpu", speculative=s) for s in ("mtp", None))
    order, run = [], speedup.Run.of

    def timed(engine, *arguments):
        order.append(engine)
        return replace(run(engine, *arguments), seconds=1 if engine is llm else 2)

    monkeypatch.setattr(speedup.Run, "of", timed)
    per_step, _, ratio, _, same = speedup.measure(llm, off, [[{"prompt": "ab"}]] * 3, 0.7)
    assert order == [llm, off, off, llm, llm, off]
    assert float(per_step) > 2 and (ratio, same) == ("2.000 (2.00 to 2.00)", "3 of 3")
