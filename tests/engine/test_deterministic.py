"""On a GPU under --deterministic, a request's answer is the same in any batch or history."""

import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from tandem import LLM, SamplingParams, TandemError
from tandem.ops.kernels import Kernels
from tests.engine.test_one_answer import STYLES, plain_answers, random_history, text_paths
from tests.helpers.eagle3_heads import add_eagle3
from tests.helpers.mtp_heads import save_predictable_model

pytestmark = pytest.mark.gpu
SHAPES = Path(__file__).parents[2] / "benchmarks/shapes"


def test_no_history_changes_a_bit(tmp_path):
    save_predictable_model(tmp_path, noise=0.15)
    answers, totals = plain_answers(tmp_path, "cuda"), Counter()
    proposers = [{}, {"speculative": "mtp"}, {"speculative": "ngram"}, add_eagle3(tmp_path)]
    for seed in range(24):
        settings = proposers[seed % 4] | {"deterministic": True}
        scheduler = random_history(tmp_path, answers, seed, device="cuda", **settings)
        totals.update(text_paths(scheduler), accepted=scheduler.drafts.accepted_tokens)
    assert min(totals.values()) > 0, f"the histories missed a path: {totals}"


@pytest.mark.parametrize("shape", ["qwen3-0.6b", "llama-8b"])
def test_a_real_shape_gives_the_same_bits_in_any_batch(tmp_path, shape):
    shutil.copy(SHAPES / f"{shape}.json", tmp_path / "config.json")
    rng = random.Random(0)
    lengths = [1, 127, 128, 129, 3000, *(rng.randint(2, 400) for _ in range(95))]
    prompts = [rng.choices(range(9999), k=length) for length in lengths]
    params = [
        SamplingParams(seed=i, max_tokens=rng.randint(20, 60), **STYLES[i % 5]) for i in range(100)
    ]

    def answers(count=100, deterministic=True, **settings):
        settings = {"num_blocks": 2500, "max_num_seqs": 104} | settings
        llm = LLM(tmp_path, load_format="dummy", deterministic=deterministic, **settings)
        return llm.generate(prompts[:count], params[:count])

    together = answers()
    assert answers(8, max_num_seqs=1) == together[:8]
    assert answers(max_num_seqs=24, max_num_batched_tokens=333, block_size=8) == together
    assert answers(speculative="ngram", adaptive_speculation=False, num_blocks=300) == together
    assert answers(8, deterministic=False, max_num_seqs=1) != answers(deterministic=False)[:8]


def test_a_matmul_that_depends_on_the_batch_is_refused(tiny_llama, monkeypatch):
    matmul = Kernels.matmul

    def uneven(kernels, x, weight, bias, out, tokens):
        matmul(kernels, x, weight, bias, out, tokens)
        if tokens == 40:
            matmul(kernels, kernels.view(weight.data_ptr(), x.shape), weight, bias, out, 1)

    monkeypatch.setattr(Kernels, "matmul", uneven)
    with pytest.raises(TandemError, match="other bits for 40 tokens"):
        LLM(tiny_llama, deterministic=True, num_blocks=8)
