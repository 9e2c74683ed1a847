"""The head that is trained is the head that is served."""

import itertools
import time

import numpy as np
import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from tandem import LLM, SamplingParams, TandemError
from tandem.core.config import TrainConfig
from tandem.core.request import RequestLimits
from tandem.engine.setup import load_engine
from tandem.models.loader.mtp_weights import save_head
from tandem.models.registry import read_architecture
from tandem.ops.backend import Backend
from tandem.training import train_mtp
from tandem.training.autograd import open_framework
from tandem.training.student import FrozenWeights, Student
from tandem.training.teacher import Task, Teacher
from tandem.training.trainable import check_trainable
from tandem.training.trainer import Trainer
from tests.engine.simulation import make_engine
from tests.engine.spec_decode.draft_spy import watch_drafts
from tests.helpers.mtp_heads import random_head
from tests.helpers.pangu_reference import Pangu
from tests.helpers.quantized.checkpoint import quantize_checkpoint
from tests.helpers.quantized.fp8 import Fp8Blocks
from tests.helpers.tiny_models import SMALL_GEMMA4, VOCAB, save_random_model, tiny_settings
from tests.models.families.test_agreement import MODELS
from tests.models.loader.test_sharding import MTP, follower_pools  # noqa: F401

LIMITS = RequestLimits(VOCAB, frozenset(), 64, 64)
SHORT_WINDOW = {"sliding_window": 12}  # shorter than the texts
YARN = {
    "rope_type": "yarn",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}
TRAINABLE = {
    name: MODELS[name]
    for name in ("llama with biases", "qwen2 with yarn", "qwen3", "ernie4_5 with biases")
} | {
    "mistral": ("mistral", SHORT_WINDOW),
    "mixtral": ("mixtral", {}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "minimax_m2": ("minimax_m2", {}),
    "gemma2": ("gemma2", SHORT_WINDOW),
    "gemma3": ("gemma3_text", SHORT_WINDOW),
    "gemma4": ("gemma4_text", SHORT_WINDOW),
    "gemma4 with shared KV": ("gemma4_text", SMALL_GEMMA4 | SHORT_WINDOW),
    "gpt_oss": ("gpt_oss", SHORT_WINDOW),
    "glm4_moe": ("glm4_moe", {}),
    "deepseek_v3 with yarn": ("deepseek_v3", {"rope_parameters": YARN, "attention_bias": True}),
    "deepseek_v3 with whole queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False},
    ),
    "pangu_ultra_moe": ("pangu_ultra_moe", {}),
}
_FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
LONG_ROPE = {
    "original_max_position_embeddings": 128,
    "rope_parameters": {"rope_type": "longrope", "rope_theta": 5000.0, **_FACTORS},
}


def collect_passages(engine, tasks, count):
    teacher, passages = Teacher(engine, LIMITS, iter(tasks), seed=0), []
    while len(passages) < count:
        passages += teacher.step()
    return passages


def save_model(folder, family, overrides):
    if family == "pangu_ultra_moe":
        Pangu(folder, **overrides)
    else:
        save_random_model(folder, family, **overrides)


def read_weights(folder):
    return {name: x.float().numpy() for name, x in load_file(folder / "model.safetensors").items()}


def make_student(folder, library):
    model, framework = read_weights(folder), open_framework(Backend("cpu", library))
    frozen = FrozenWeights(model["model.embed_tokens.weight"], model["model.norm.weight"])
    head = random_head(folder, as_trained=True)
    return framework, Student(framework, read_architecture(folder), frozen, head)


@pytest.mark.parametrize("name", TRAINABLE)
def test_the_student_drafts_as_the_engine_does(tmp_path, monkeypatch, name):
    family, overrides = TRAINABLE[name]
    save_model(tmp_path, family, overrides)
    weights = read_weights(tmp_path)
    output = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
    save_head(tmp_path, random_head(tmp_path, as_trained=True), np.arange(VOCAB, dtype=np.int32))
    settings = {"num_speculative_tokens": 3, "adaptive_speculation": False, "num_blocks": 32}
    llm, seen = LLM(tmp_path, device="cpu", speculative="mtp", **settings), []
    engine = make_engine(tmp_path, num_blocks=32, max_num_seqs=1)
    watch_drafts(monkeypatch, engine.pool.device, lambda *draft: seen.append(draft))
    llm.generate(list(range(20, 40)), SamplingParams(max_tokens=5, ignore_eos=True, seed=0))

    text = list(seen[2][0])  # the prompt, the first token and two drafts
    passages = collect_passages(engine, [Task(text), Task([7] * 30)] * 2, 2)
    check_trainable(architecture := read_architecture(tmp_path))
    for library in ("paddle", "torch"):
        framework, student = make_student(tmp_path, library)
        for depth, prediction in enumerate(student.predict(passages, 3)):
            logits = framework.to_numpy(prediction.states)[19] @ output.T
            if cap := architecture.logit_softcap:
                logits = cap * np.tanh(logits / cap)
            np.testing.assert_allclose(logits, seen[depth][2], atol=0.01)  # states are in float16
            assert (prediction.target_states[19] == passages[0].states[20 + depth]).all()


@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "gpt_oss", "pangu_ultra_moe"])
def test_a_head_starts_near_its_projection_and_every_weight_is_trained(tmp_path, family):
    save_model(tmp_path, family, {})
    config = TrainConfig(model=str(tmp_path), out=tmp_path, device="cpu", minutes=0.1)
    spec = train_mtp._prepare_teacher(config)
    engine = load_engine(spec)
    passages = collect_passages(engine, (Task([i, 4], 30) for i in itertools.count()), 8)
    trainer = Trainer(spec, engine.pool.device, config, passages)

    def squared_error():
        [prediction] = trainer._student.predict(passages, 1)
        states, target = trainer._f.to_numpy(prediction.states), prediction.target_states
        return np.square(states - target).sum() / np.square(target).sum()

    # There are fewer tokens than the projection has inputs, so it fits them closely.
    assert squared_error() < 0.1
    before = trainer.weights()
    for _ in range(2):  # the first step cannot reach what lies before a matrix of zeros
        trainer.train_step(passages, progress=0.9)
    assert squared_error() < 0.2
    assert all((values != before[name]).any() for name, values in trainer.weights().items())


@pytest.mark.usefixtures("follower_pools")
@pytest.mark.parametrize(("family", "ranks"), [("deepseek_v3", 1), ("pangu_ultra_moe", 3)])
def test_a_head_for_latent_attention_learns_and_drafts_in_place_of_the_familys(
    tmp_path, family, ranks
):
    """DeepSeek's checkpoint is in FP8, and openPangu's has a head with experts of its own."""
    if family == "deepseek_v3":
        save_model(tmp_path, family, {})
        quantize_checkpoint(tmp_path, Fp8Blocks())
    else:
        save_model(tmp_path, family, {"intermediate_size": 192, "moe_intermediate_size": 48})
    config = TrainConfig(model=str(tmp_path), out=tmp_path / "head", device="cpu", minutes=0.1)
    spec, prompts = train_mtp._prepare_teacher(config), [[token, 4] for token in range(10, 18)]
    greedy = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    settings = {"device": "cpu", "num_blocks": 64, "tensor_parallel_size": ranks}
    plain = LLM(tmp_path, **settings).generate(prompts, greedy)
    texts = [Task(each.prompt_token_ids + each.outputs[0].token_ids) for each in plain]
    passages = collect_passages(engine := load_engine(spec), texts * 2, len(texts))
    trainer = Trainer(spec, engine.pool.device, config, passages)

    def served_tokens_per_step():
        save_head(config.out, trainer.weights(), trainer.vocabulary)
        llm = LLM(tmp_path, mtp_weights=config.out, **settings, **MTP)
        assert llm.generate(prompts, greedy) == plain
        return llm.draft_counts().tokens_per_step

    config.out.mkdir()
    untrained = served_tokens_per_step()
    for _ in range(12):
        trainer.train_step(passages, progress=0.6)
    assert served_tokens_per_step() > max(untrained, 2)


@pytest.mark.parametrize(
    ("family", "overrides", "feature"),
    [
        ("qwen3_next", {}, "experts.*the head in its checkpoint"),
        ("qwen3_5_text", {}, "attention with `gated`.*the head in its checkpoint"),
        ("phi3", LONG_ROPE, "long RoPE.*train; use --speculative ngram"),
    ],
)
def test_a_head_that_the_student_does_not_compute_is_refused(tmp_path, family, overrides, feature):
    """Before any weight is read: the folder has none."""
    AutoConfig.for_model(family, **tiny_settings(family, **overrides)).save_pretrained(tmp_path)
    with pytest.raises(TandemError, match=f"MTP head has {feature}"):
        train_mtp.train_head(TrainConfig(model=str(tmp_path), out=tmp_path), time.monotonic())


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
