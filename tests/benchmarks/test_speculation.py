"""The speculation benchmarks, on a small model."""

import pytest

from benchmarks.common.models import SMALL_LLAMA
from benchmarks.speculation import forced_acceptance


def test_the_forced_output_gives_two_and_a_half_tokens_a_step(monkeypatch):
    monkeypatch.setattr(forced_acceptance, "RUNS", 1)
    model = SMALL_LLAMA | {"num_hidden_layers": 7, "hidden_size": 64, "intermediate_size": 64}
    results = forced_acceptance.measure(model, "cpu", draft_vocab=500)
    assert results["off"][1] == 1
    assert results["eagle3, always 3 drafts"][1] == pytest.approx(2.5, abs=0.02)
