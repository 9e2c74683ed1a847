"""Memory, roofline and speed, against figures that were measured or worked out apart from them."""

import json
import math
from pathlib import Path

import pytest

from benchmarks import simulator
from benchmarks.common.models import SHAPES, model_folder
from benchmarks.common.workloads import Workload, workloads
from benchmarks.gpu.roofline import roofline_seconds
from benchmarks.simulator.measurements import Measurements
from benchmarks.speculation.forced_acceptance import head_config
from tandem.commands.plan.counting_device import packed_bytes
from tandem.commands.plan.gpus import GPUS
from tandem.commands.plan.machines import Machines
from tandem.commands.plan.model_source import open_model
from tandem.commands.plan.rank_memory import RankMemory
from tandem.commands.plan.roofline import Roofline
from tandem.commands.plan.speed import GroupSpeed
from tandem.commands.plan.step_times import StepTimes
from tandem.core.config import ServeConfig
from tandem.engine.memory import weight_bytes
from tandem.ops.quant_gemm import MatrixShape, QuantFormat
from tests.helpers.tiny_models import FAMILY_SETTINGS, SMALL_GEMMA4, tiny_settings
from tests.helpers.tiny_vision_models import tiny_vision_settings

H100 = GPUS["h100"]


def shape(name):
    return json.loads((SHAPES / f"{name}.json").read_text())


def spec_of(config, **settings):
    with model_folder(config) as folder, open_model(ServeConfig(model=folder, **settings)) as model:
        return model.resolve()


def memory_of(config, **settings):
    return RankMemory.of(spec_of(config, **settings), H100)


@pytest.mark.parametrize(
    ("name", "flag", "tokens"),
    [("qwen3-0.6b", None, 16384), ("qwen3-0.6b", 8192, 8192), ("gemma-3-12b", None, 8192)],
)
def test_a_narrow_model_without_windows_takes_larger_steps_by_default(name, flag, tokens):
    narrow, wide = (shape(name) | {"hidden_size": size} for size in (1024, 2048))
    assert spec_of(narrow, max_num_batched_tokens=flag).limits.token_budget == tokens
    assert spec_of(wide).limits.token_budget == 8192


def test_the_pool_is_that_of_a_recorded_start():
    measured = Measurements.load(Path(simulator.__file__).with_name("h100.json"))
    real = measured.profiles["llama-8b"].pool_tokens
    assert memory_of(shape("llama-8b")).tokens_held(1024) == pytest.approx(real, rel=0.01)


@pytest.mark.parametrize(
    ("name", "gib"), [("gpt-oss-20b", 55.37), ("qwen3.5-9b", 51.63), ("gemma-3-12b", 46.22)]
)
def test_the_pools_of_mixed_layers_are_those_of_starts_on_an_h100(name, gib):
    assert memory_of(shape(name)).pool_bytes / 2**30 == pytest.approx(gib, rel=0.01)


@pytest.mark.parametrize("family", ["llama", *FAMILY_SETTINGS])
@pytest.mark.parametrize(
    "settings", [{"quantization": "fp8"}, {"tensor_parallel_size": 2}], ids=["fp8", "two ranks"]
)
def test_every_familys_layers_are_counted(family, settings):
    sizes = {"intermediate_size": 256, "moe_intermediate_size": 256}
    config = tiny_settings(family, model_type=family, **sizes)
    config |= {key: 128 for key in config if key.startswith("shared_expert")}
    spec = spec_of(config, **settings)
    least = weight_bytes(spec.architecture, spec.config.quantization, spec.config.parallel)
    assert least <= RankMemory.of(spec, H100).weights < 1.3 * least


@pytest.mark.parametrize(
    "config",
    [
        tiny_vision_settings("gemma4", SMALL_GEMMA4, {"use_clipped_linears": True}),
        tiny_vision_settings("gemma4_unified"),
    ],
    ids=["small", "unified"],
)
def test_gemma_4s_other_towers_and_embeddings_are_counted(config):
    spec = spec_of(config)
    least = weight_bytes(spec.architecture, None, spec.config.parallel)
    assert least <= RankMemory.of(spec, H100).weights < 1.3 * least


def test_layers_that_share_kv_take_none():
    own = tiny_settings("gemma4_text", model_type="gemma4_text", **SMALL_GEMMA4)
    own |= {"layer_types": ["full_attention"] * 6}
    shared, unshared = (memory_of(own | {"num_kv_shared_layers": n}) for n in (4, 0))
    assert 3 * shared.request_bytes(100) == unshared.request_bytes(100)


def test_an_eagle3_head_takes_its_weights_and_one_layer_of_kv():
    plain = memory_of(config := shape("llama-8b"))
    with model_folder(head_config(config, 32000)) as head:
        drafting = memory_of(config, speculative="eagle3", mtp_weights=head)
    published = 4096 * (3 * 4096 + 2 * 6144 + 4096 + 3 * 14336 + 32000)  # fc, layer, LM head
    assert drafting.weights - plain.weights == pytest.approx(2 * published, rel=0.01)
    assert drafting.request_bytes(16) == plain.request_bytes(16) * 33 // 32 + 2 * 4096


def test_each_setting_takes_its_memory():
    plain = memory_of(config := shape("llama-8b"))
    vocab, layer = config["vocab_size"], 218e6
    assert memory_of(config, max_num_seqs=1280).buffers - plain.buffers > 2 * 1024 * vocab * 4
    assert memory_of(config, speculative="mtp").weights - plain.weights > 2 * layer
    assert memory_of(config, kv_cache_dtype="fp8").tokens_held(16) > 1.9 * plain.tokens_held(16)
    with_lora = memory_of(config, enable_lora=True)  # eight slots, of 80 MiB at rank 16
    assert 8 * 80 <= (plain.pool_bytes - with_lora.pool_bytes) / 2**20 < 8 * 100
    lower = memory_of(config, gpu_memory_utilization=0.8)
    assert plain.pool_bytes - lower.pool_bytes == pytest.approx(H100.total_bytes / 10, rel=1e-3)


def test_a_request_grows_only_in_the_layers_that_attend_to_all():
    for name, layers in ("gemma-3-12b", 8), ("gpt-oss-20b", 12), ("qwen3.5-9b", 8):
        memory = memory_of(config := shape(name))
        token_bytes = layers * 2 * config["num_key_value_heads"] * config["head_dim"] * 2
        assert memory.request_bytes(4096) - memory.request_bytes(2048) == 2048 * token_bytes
        assert memory.tokens_held(4096) > memory.tokens_held(2048)


@pytest.mark.gpu
def test_packed_matrices_have_the_kernels_size(backend):
    kernels = backend.open(1).kernels
    groups = {"bfloat16": [0], "int8": [64], "int4": [32, 128], "fp8": [0, 128], "fp4": [16, 32]}
    for format in (QuantFormat(element, n) for element, sizes in groups.items() for n in sizes):
        for matrix in MatrixShape(format, 4096, 2880), MatrixShape(format, 72, 200):
            assert packed_bytes(matrix) == kernels.quant_weight_bytes(matrix), matrix


@pytest.mark.parametrize("name", ["llama-8b", "qwen3-0.6b"])
def test_a_dense_models_roofline_is_the_textbook_one(name):
    c, load, bandwidth, flops = shape(name), workloads()["mixed"], 3e12, 7e14
    hidden, layers = c["hidden_size"], c["num_hidden_layers"]
    queries, keys = (c[f"num_{n}_heads"] * c["head_dim"] for n in ("attention", "key_value"))
    body = layers * hidden * (2 * queries + 2 * keys + 3 * c["intermediate_size"])
    weights = body + hidden * c["vocab_size"]
    total = sum(2 * body * n + 2 * layers * queries * n * n for n, _ in load.lengths) / flops
    for step in range(1, max(output for _, output in load.lengths)):
        contexts = [n + step for n, output in load.lengths if output > step]
        total += 2 * weights * max(1 / bandwidth, len(contexts) / flops)
        total += sum(contexts) * layers * keys * 4 / bandwidth
    assert roofline_seconds(c, load, bandwidth, flops) == pytest.approx(total, rel=1e-12)


def step_bytes(name, rows, context):
    return roofline_seconds(shape(name), Workload(0, [(context - 1, 2)] * rows), 1, math.inf)


def test_the_roofline_counts_stored_bytes_chosen_experts_and_windows():
    expert = 3 * 2880 * 2880 * 4.25 / 8
    rest = 2 * 2880 * (24 * (2 * 4096 + 2 * 512 + 32) + 201088)
    cache = 12 * 2048 * (1000 + 128)
    assert step_bytes("gpt-oss-20b", 1, 1000) == pytest.approx(24 * 4 * expert + rest + cache)
    all_chosen = 24 * 32 * expert + rest + 256 * cache
    assert step_bytes("gpt-oss-20b", 256, 1000) == pytest.approx(all_chosen)

    roofline = Roofline.of(spec_of(shape("gemma-3-12b")).architecture)
    pairs = 8 * sum(range(4096)) + 40 * sum(min(n, 1024) for n in range(4096))
    assert roofline.attention_flops(4096) == pytest.approx(4 * 16 * 256 * pairs, rel=1e-3)


@pytest.mark.parametrize(
    ("gpu", "deterministic", "width"),
    [("h100", False, 320), ("h100", True, 1088), ("a100", False, 1088)],
)
def test_latent_prompts_are_expanded_only_where_a_step_would(gpu, deterministic, width):
    spec = spec_of(shape("deepseek-v3") | {"num_hidden_layers": 4}, deterministic=deterministic)
    roofline = StepTimes.of(spec, Machines(GPUS[gpu], 1, 8), 4096).roofline
    assert roofline.attention_flops(1000) == 4 * 128 * width * 1000**2


def test_the_roofline_reads_and_writes_a_recurrent_state():
    row = step_bytes("qwen3.5-9b", 2, 100) - step_bytes("qwen3.5-9b", 1, 100)
    assert row == 2 * 24 * 32 * 128 * 128 * 4 + 100 * 8 * 4096


# Tokens a second on the standard workloads, as measured for docs/performance.md.
@pytest.mark.parametrize(
    ("name", "gpu", "settings", "measured"),
    [
        ("llama-8b", "h100", {}, (195, 9115, 43391, 1856)),
        ("llama-3b", "h100", {}, (436, 15017)),
        ("llama-1b", "h100", {}, (1060, 42290, 263448, 9310)),
        ("llama-8b", "h200", {}, (244, 10262, 43089, 2143)),  # without the fused matmuls
        ("qwen3-0.6b", "h100", {}, (1423, 22053, 375989, 4842)),
        ("gpt-oss-20b", "h100", {}, (502, 13167, 77368)),
        ("qwen3.5-9b", "h100", {}, (176, 8383, 41437)),
        ("gemma-3-12b", "h200", {}, (157, 5413, 28099)),
        ("gemma-3-12b", "h100", {}, (117, 3668, 26291)),
        ("llama-8b", "h100", {"quantization": "wint4"}, (477, 9997, 43270, 2196)),
        (
            "llama-8b",
            "h100",
            {"quantization": "fp8", "kv_cache_dtype": "fp8"},
            (313, 13369, 61596, 2683),
        ),
    ],
)
def test_speeds_stay_near_those_that_were_measured(name, gpu, settings, measured):
    spec = spec_of(shape(name), **settings)
    memory = RankMemory.of(spec, GPUS[gpu])
    for (workload, load), real in zip(workloads().items(), measured, strict=False):
        speed = GroupSpeed.of(spec, Machines(GPUS[gpu]), memory, load.lengths)
        _, seconds = speed.run_at_once(load.lengths)
        tokens = sum(lengths[workload != "prefill"] for lengths in load.lengths)
        assert tokens / seconds == pytest.approx(real, rel=0.1), workload
