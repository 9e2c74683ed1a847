"""The head that is trained is the head that is served."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tandem import LLM, SamplingParams
from tandem.core.request import RequestLimits
from tandem.models.loader.mtp_weights import save_head
from tandem.models.registry import read_architecture
from tandem.ops.backend import Backend
from tandem.training.autograd import open_framework
from tandem.training.student import FrozenWeights, Student
from tandem.training.teacher import Task, Teacher
from tests.engine.simulation import make_engine
from tests.engine.spec_decode.draft_spy import watch_drafts
from tests.helpers.mtp_heads import random_head
from tests.helpers.tiny_models import VOCAB, save_random_model
from tests.models.families.test_agreement import MODELS

LIMITS = RequestLimits(VOCAB, frozenset(), 64, 64)


def collect_passages(engine, tasks, count):
    teacher, passages = Teacher(engine, LIMITS, iter(tasks), seed=0), []
    while len(passages) < count:
        passages += teacher.step()
    return passages


def make_student(folder, library):
    model, framework = (
        load_file(folder / "model.safetensors"),
        open_framework(Backend("cpu", library)),
    )
    frozen = FrozenWeights(model["model.embed_tokens.weight"], model["model.norm.weight"])
    return framework, Student(framework, read_architecture(folder), frozen, random_head(folder))


@pytest.mark.parametrize("library", ["paddle", "torch"])
@pytest.mark.parametrize(
    "name", ["llama with biases", "qwen2 with yarn", "qwen3", "ernie4_5 with biases"]
)
def test_the_student_drafts_as_the_engine_does(tmp_path, monkeypatch, name, library):
    family, overrides = MODELS[name]
    output = save_random_model(tmp_path, family, **overrides).lm_head.weight.detach().numpy()
    save_head(tmp_path, random_head(tmp_path), np.arange(VOCAB, dtype=np.int32))
    settings = {"num_speculative_tokens": 3, "adaptive_speculation": False, "num_blocks": 8}
    llm, seen = LLM(tmp_path, device="cpu", speculative="mtp", **settings), []
    engine = make_engine(tmp_path, num_blocks=8, max_num_seqs=1)
    watch_drafts(monkeypatch, engine.pool.device, lambda *draft: seen.append(draft))
    llm.generate(list(range(20, 40)), SamplingParams(max_tokens=5, ignore_eos=True, seed=0))

    text = list(seen[2][0])  # the prompt, the first token and two drafts
    passages = collect_passages(engine, [Task(text), Task([7] * 30)] * 2, 2)
    framework, student = make_student(tmp_path, library)
    for depth, prediction in enumerate(student.predict(passages, 3)):
        logits = framework.to_numpy(prediction.states)[19] @ output.T
        np.testing.assert_allclose(logits, seen[depth][2], atol=0.01)  # states are in float16
        assert (prediction.target_states[19] == passages[0].states[20 + depth]).all()


def test_paddle_and_pytorch_give_the_same_gradients(tiny_llama):
    passages = collect_passages(make_engine(tiny_llama, num_blocks=99), [Task([3, 4], 20)] * 200, 3)
    gradients = []
    for library in ("paddle", "torch"):
        f, student = make_student(tiny_llama, library)
        loss = sum(
            (g.states * f.array(g.target_states)).sum() for g in student.predict(passages[:3], 2)
        )
        gradients.append([f.to_numpy(g) for g in f.gradients(loss, list(student.weights.values()))])
    for one, other in zip(*gradients, strict=True):
        assert np.linalg.norm(one - other) < 1e-4 * np.linalg.norm(other)


def test_the_teacher_has_every_state_despite_cache_hits_and_preemption(tmp_path):
    reference = save_random_model(tmp_path, "llama")
    engine = make_engine(tmp_path, num_blocks=9, max_num_seqs=6, kv_cache_ratio=1)
    passages = collect_passages(engine, [Task([5] * 20 + [i], 40) for i in range(30)], 12)
    counters = engine.scheduler.counters
    assert counters.preemptions and counters.prefix_cache_hits
    for passage in passages:
        ids = reference.lm_head.weight.new_tensor(passage.tokens).long()
        expected = reference.model(ids[None]).last_hidden_state[0].detach().numpy()
        np.testing.assert_allclose(passage.states, expected, atol=0.01)
