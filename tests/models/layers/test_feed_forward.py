"""Each kind of feed-forward network against NumPy: whole, quantized, and split among ranks."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tandem import LLM, SamplingParams, TandemError
from tandem.core.model_config import ModelConfig
from tandem.models.architecture import Architecture
from tandem.models.layers.feed_forward import FeedForwardBuffers
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.loader.sharding import Shard, ShardedWeights, shard_architecture
from tandem.models.loader.weight_source import SavedWeight
from tandem.models.specs.attention import AttentionSpec
from tandem.models.specs.feed_forward import MoESpec
from tandem.ops.batch import StepShape
from tandem.ops.quant_gemm import DeferredNorm
from tests.engine.distributed.rank_cases import SMALL
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.tiny_models import save_random_model, tiny_settings
from tests.ops import oracles
from tests.ops.harness import Harness, Row, bfloat16_bits, normal

HIDDEN, EPS = 128, 1e-6
EXPERTS = MoESpec(layers=(0, 1, 2), count=8, top_k=3, size=64, min_score_sum=0.0)


def describe(hidden_act="silu", intermediate_size=256, **fields):
    settings = tiny_settings("llama", hidden_act=hidden_act)
    config = ModelConfig.parse(settings, "config.json")
    config = config.model_copy(update={"intermediate_size": intermediate_size})  # past any limit
    return Architecture(config, (AttentionSpec.of(config),), **fields)


def project(weights, name, x):
    return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)


def mlp(weights, name, x, activation):
    halves = [project(weights, f"{name}.{half}_proj", x) for half in ("gate", "up")]
    return project(weights, f"{name}.down_proj", activation(np.hstack(halves)))


def mix(weights, name, x, logits, activation, scales=1):
    """A softmax over the best three logits weighs the experts."""
    shares = np.exp(logits) * (logits >= np.sort(logits)[:, -3:-2])
    shares = shares / shares.sum(1, keepdims=True) * scales
    return sum(shares[:, [e]] * mlp(weights, f"{name}.{e}", x, activation) for e in range(8))


def gemma3(weights, x):
    return mlp(weights, "mlp", x, oracles.geglu)


def gpt_oss(weights, x):
    activation = partial(oracles.clamped_swiglu, alpha=1.702, limit=1.5)
    return mix(weights, "mlp.experts", x, project(weights, "mlp.router", x), activation)


def qwen(weights, x):
    routed = mix(weights, "mlp.experts", x, project(weights, "mlp.gate", x), oracles.swiglu)
    gate = 1 / (1 + np.exp(-project(weights, "mlp.shared_expert_gate", x)))
    return routed + gate * mlp(weights, "mlp.shared_expert", x, oracles.swiglu)


def gemma4(weights, x):
    def norm(name, values):
        return oracles.rms_norm(values, weights[f"{name}.weight"], EPS)

    logits = project(weights, "router.proj", x * weights["router.scale"] * HIDDEN**-0.5)
    inputs, scales = norm("pre_feedforward_layernorm_2", x), weights["router.per_expert_scale"]
    routed = mix(weights, "experts", inputs, logits, oracles.geglu, scales)
    dense = norm("post_feedforward_layernorm_1", gemma3(weights, x))
    return dense + norm("post_feedforward_layernorm_2", routed)


NETWORKS = {
    gemma3: describe("gelu_pytorch_tanh"),
    gpt_oss: describe(
        experts=replace(EXPERTS, router="router", router_bias=True, expert_bias=True),
        swiglu_clamp=(1.702, 1.5),
    ),
    qwen: describe(experts=replace(EXPERTS, shared_size=96, shared_gate=True)),
    gemma4: describe(
        "gelu_pytorch_tanh",
        experts=replace(EXPERTS, router="router.proj", beside_mlp=True),
        feedforward_norms=True,
    ),
}


class Weights(dict):
    @classmethod
    def random(cls, rng, architecture):
        """The vectors are powers of two, so that a GPU routes on the same inputs as NumPy."""
        return cls(
            (name, normal(rng, *shape, scale=shape[-1] ** -0.5))
            if len(shape) == 2
            else (name, rng.choice([-1, 0.5, 2], shape) * (8 if name == "router.scale" else 1))
            for name, shape in architecture.layer_shapes(0).items()
        )

    def has(self, name):
        return name in self

    def weight(self, name):
        return SavedWeight.of(bfloat16_bits(self[name]))


@pytest.fixture(scope="module")
def harness(backend):
    return Harness(backend.open(threads=2))


def run(harness, architecture, source, x, quantization=None):
    device, tokens = harness.device, len(x)
    loader = LayerLoader(
        device, source, LoadQueue(device), architecture.precision(quantization), tokens
    )
    layer = FeedForwardBuffers(device, architecture, tokens).build_layer(loader, 0)
    ones, out = harness.put(np.ones(HIDDEN), "bfloat16"), harness.poisoned(tokens, HIDDEN)
    norm = DeferredNorm(harness.put(x, "float32"), None, ones, EPS, harness.put(0 * x))
    batch = harness.batch([Row([5] * tokens)], [(0, tokens)])
    last = layer(norm, batch, out, StepShape(entries=1, decodes=0, sampled=0, tokens=tokens))
    harness.kernels.finish_matmul(last, out, tokens)
    return harness.get(out)


def signs(rng, tokens):
    """Inputs that a norm leaves as they are."""
    return rng.choice([-1.0, 1.0], (tokens, HIDDEN))


def assert_near(harness, got, expected, tolerance=2e-4):
    errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < tolerance + (0.015 if harness.device.name == "cuda" else 0)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("quantization", "tolerance"), [(None, 2e-4), ("wint8", 0.025), ("fp8", 0.13)]
)
@pytest.mark.parametrize("tokens", [2, 70])
def test_a_network_agrees_with_numpy(harness, network, quantization, tolerance, tokens):
    rng, architecture = np.random.default_rng(0), NETWORKS[network]
    weights, x = Weights.random(rng, architecture), signs(rng, tokens)
    got = run(harness, architecture, weights, x, quantization)
    assert_near(harness, got, network(weights, x), tolerance)


@pytest.mark.parametrize("network", [gpt_oss, qwen])
def test_the_ranks_outputs_add_up_with_each_bias_once(harness, network):
    rng, whole = np.random.default_rng(0), NETWORKS[network]
    weights, x, own = Weights.random(rng, whole), signs(rng, 9), shard_architecture(whole, 2)
    shapes = whole.layer_shapes(0), own.layer_shapes(0)
    ranks = (ShardedWeights(weights, Shard(rank, 2), *shapes) for rank in range(2))
    assert_near(harness, sum(run(harness, own, rank, x) for rank in ranks), network(weights, x))


def test_a_model_of_only_experts_has_no_use_for_its_intermediate_size(harness):
    rng = np.random.default_rng(0)
    architecture = describe(intermediate_size=2**50 + 1, experts=NETWORKS[qwen].experts)
    architecture.check("cuda")
    weights, x = Weights.random(rng, architecture), signs(rng, 3)
    assert_near(harness, run(harness, architecture, weights, x), qwen(weights, x))
    with pytest.raises(TandemError, match="intermediate_size that is no multiple of 8"):
        replace(architecture, experts=replace(EXPERTS, layers=(1, 2))).check("cuda")


def test_rounding_counts_a_norms_offset_and_does_without_a_value_projection(harness):
    device, architecture = harness.device, NETWORKS[gemma3]
    weights = Weights.random(np.random.default_rng(0), architecture)
    loader = LayerLoader(device, weights, LoadQueue(device), architecture.precision("wint4"))
    inputs = loader.after_norm("input_layernorm", 1).normed_inputs
    inputs.norm.copy_to(device, gains := device.empty([HIDDEN], "bfloat16"))
    assert (harness.get(gains) == 1 + weights["input_layernorm.weight"]).all()
    del weights["self_attn.v_proj.weight"]
    assert loader.after_norm("input_layernorm", 1).normed_inputs is None


def test_two_ranks_of_gemma4_norm_whole_outputs_and_cap_all_logprobs(tmp_path):
    experts = {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 72}
    reference = save_random_model(tmp_path, "gemma4_text", enable_moe_block=True, **experts)
    prompt = list(range(9, 60))
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=5, prompt_logprobs=0)
    [result] = LLM(tmp_path, tensor_parallel_size=2, **SMALL).generate([prompt], params)
    assert_agrees(reference, [result], TOLERANCE["cpu"])
    expected = reference(torch.tensor([prompt])).logits[0].detach().log_softmax(-1).numpy()
    near = partial(pytest.approx, abs=TOLERANCE["cpu"])
    assert [score for score, _ in result.prompt_logprobs] == near(expected[range(50), prompt[1:]])
    [top] = result.outputs[0].top_logprobs
    assert [score for _, score in top] == near(np.sort(expected[-1])[::-1][:5])
