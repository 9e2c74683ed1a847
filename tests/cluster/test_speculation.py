"""An MTP head across a real hand-off, on a GPU if there is one."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tandem import LLM, SamplingParams
from tests.cluster.server import Server
from tests.cluster.test_gpu import as_result
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.mtp_heads import save_predictable_model
from tests.helpers.tiny_models import VOCAB

FLAGS = (
    "--speculative mtp --mtp-weights . --num-speculative-tokens 3 --no-adaptive-speculation "
    "--min-remote-prefill 0 --max-num-batched-tokens 64 --max-num-seqs 16 --num-blocks 1000"
)


def test_a_split_cluster_drafts_as_one_engine_does_and_counts_it(tmp_path, backend):
    reference, rng = save_predictable_model(tmp_path, noise=0.15), random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=n) for n in (1, 15, 16, 17, 63, 64, 65, 300) * 2]
    fields, name = {"temperature": 0, "max_tokens": 40}, "spec_decode_num_{}_total".format
    python_proxy = {"RAY_SERVE_ENABLE_HA_PROXY": "0"}  # the other servers have HAProxy
    with Server(tmp_path, FLAGS, python_proxy, cwd=tmp_path) as server:
        assert server.metric(name("accepted_tokens_per_pos"), position="2") == 0
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda p: as_result(p, server.stream(p, **fields)), prompts))
        server.wait_until_idle()
        assert server.metric("handoffs_total") == len(prompts)
        counted = [server.metric(name(n)) for n in ("drafts", "draft_tokens", "accepted_tokens")]
        counted += [server.metric(name("accepted_tokens_per_pos"), position=i) for i in "012"]

    assert_agrees(reference, results, TOLERANCE[backend.device])
    settings = {"num_speculative_tokens": 3, "adaptive_speculation": False, "max_num_seqs": 16}
    llm = LLM(tmp_path, speculative="mtp", num_blocks=1000, **settings)
    alone = llm.generate(prompts, SamplingParams(ignore_eos=True, **fields))
    own = llm.draft_counts()
    expected = [own.drafts, own.draft_tokens, own.accepted_tokens, *own.accepted_by_position]
    assert min(expected) > 20
    if backend.device == "cpu":
        assert (results, counted) == (alone, expected)
    else:
        assert counted == pytest.approx(expected, rel=0.15)
