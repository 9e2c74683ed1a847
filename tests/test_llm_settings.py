"""Settings that show only in a running engine."""

from tandem import LLM, SamplingParams
from tandem.core.config import EngineConfig
from tandem.engine.spec_resolution import resolve_spec


def test_a_seed_repeats_the_answers_of_requests_that_have_none(tiny_llama):
    def answers(seed):
        llm = LLM(tiny_llama, device="cpu", num_threads=1, seed=seed)
        params = [SamplingParams(max_tokens=16, ignore_eos=True, seed=s) for s in (None, None, 7)]
        return [result.outputs[0].token_ids for result in llm.generate([[1, 2]] * 3, params)]

    first, again, other = answers(0), answers(0), answers(1)
    assert first == again and first[0] != first[1]
    assert first[0] != other[0] and first[2] == other[2]


def test_a_chat_template_may_be_text(tiny_llama):
    config = EngineConfig(model=str(tiny_llama), chat_template="{{ messages }}")
    assert resolve_spec(config, "cpu").chat_template == "{{ messages }}"
