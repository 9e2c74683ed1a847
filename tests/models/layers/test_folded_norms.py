"""On a GPU, a folded norm leaves its scale to a later op. The CPU's results would not show a layer
that forgets that op, so these tests follow the calls."""

import pytest

from tandem import LLM, SamplingParams
from tandem.ops.kernels import Kernels
from tandem.ops.matmul import TokenScales
from tests.helpers.adapters import request_for, save_adapter
from tests.helpers.tiny_models import SMALL_GEMMA4, save_random_model

NORMS = ("fold_norm", "rms_norm")
MODELS = {  # the settings, or None if no norm can be folded
    "qwen3": {},
    "qwen2": {},  # a bias on the queries, keys and values
    "qwen3_5_text": {},  # gates beside the queries
    "minimax_m2": None,  # norms that span all heads, and only experts
    "gemma4_text": SMALL_GEMMA4,
}


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("has_adapter", [False, True])
def test_each_folded_norm_is_finished_once(tmp_path, monkeypatch, family, has_adapter):
    model = save_random_model(tmp_path, family, **MODELS[family] or {})
    modules = ["q_proj", "o_proj", *["up_proj"] * (MODELS[family] is not None)]
    save_adapter(tmp_path / "adapter", model, target_modules=modules)
    llm, events = LLM(tmp_path, device="cpu", num_blocks=64, enable_lora=True), []

    def follow(name):
        op = getattr(Kernels, name)

        def followed(*arguments, **options):
            given = [x for x in (*arguments, *options.values()) if isinstance(x, TokenScales)]
            if name in NORMS or any(scales.squares is not None for scales in given):
                events.append({"fold_norm": "(", "rms_norm": "."}.get(name, ")"))
            return op(*arguments, **options)

        monkeypatch.setattr(Kernels, name, followed)

    for name in (*NORMS, "rope_cache", "gated_matmul", "swiglu", "add_lora"):
        follow(name)
    adapter = request_for(tmp_path / "adapter") if has_adapter else None
    llm.generate([[5, 6, 7]], SamplingParams(max_tokens=1), lora_request=adapter)
    calls = "".join(events)
    assert set(calls.replace("()", "")) == {"."}
    assert ("()" in calls) == (MODELS[family] is not None)
