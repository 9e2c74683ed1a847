"""`tandem plan` as a user sees it: verdicts, layouts, remedies and errors."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.common.models import LLAMA_8B
from benchmarks.speculation.forced_acceptance import head_config
from tandem.cli import app
from tandem.cluster.launch import local_cluster
from tandem.core.config import EngineConfig
from tandem.core.errors import TandemError
from tandem.engine.spec_resolution import resolve_spec
from tests.helpers.tiny_models import SMOLLM

LLAMA = json.loads(LLAMA_8B.read_text())
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QUICK = ("--max-num-seqs", "16", "--output-tokens", "8")  # little to simulate
UNMET = ("--target-itl-ms", "1")  # no rate to search for


@pytest.fixture
def save(tmp_path):
    def save(config, name="config.json"):
        (tmp_path / name).write_text(json.dumps(config))
        return tmp_path

    return save


def run(model, *flags):
    arguments = ["plan", str(model), "--gpu", "h100", *QUICK, *map(str, flags)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def plan(model, *flags):
    result = run(model, *flags, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == (0 if found["served"] and found["fits"] else 1)
    return found


def test_it_needs_no_compiler_no_ray_and_no_tensor_library(save, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['ray', 'torch', 'paddle', 'cuda']));"
        "from tandem.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "plan", save(LLAMA), "--gpu", "L40S", "--gpus", "2"]
    nothing = {"PATH": "", "CXX": "none", "TANDEM_CACHE_DIR": str(tmp_path / "cache")}
    root = Path(__file__).parents[3]
    result = subprocess.run(
        [*command, *QUICK], capture_output=True, text=True, env=nothing, cwd=root
    )
    assert (result.returncode, result.stderr) == (0, "")
    for words in "is served, and fits", "ESTIMATED", "never run on the l40s", "several GPUs":
        assert words in result.stdout
    assert "tandem serve" in result.stdout and not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "change",
    [{"model_type": "bert"}, {"hidden_act": "relu"}, {"head_dim": 48}, {"hidden_size": None}],
    ids=str,
)
def test_a_refusal_is_the_loaders_own_on_a_gpu(save, change):
    folder = save(LLAMA | change)
    with pytest.raises(TandemError) as refusal:
        resolve_spec(EngineConfig(model=str(folder)), "cuda")
    found = plan(folder)
    assert not found["served"] and str(refusal.value).endswith(found["reason"])
    assert f"is not served: {found['reason']}" in run(folder).stdout
    assert plan(save(LLAMA), "--hf-overrides", json.dumps(change))["reason"] == found["reason"]


def test_serve_takes_the_command_and_it_is_for_the_best_layout(save, monkeypatch):
    flags = (
        "--kv-cache-dtype",
        "fp8",
        "--max-model-len",
        "4K",
        "--hf-overrides",
        '{"rope_theta": 9}',
    )
    found, started = plan(save(LLAMA_70B), "--gpus", 12, "--gpus-per-node", 4, *flags), []
    assert {layout["tensor_parallel_size"] for layout in found["layouts"]} == {2, 4}
    for layout in found["layouts"]:
        roles = (layout["prefill"], layout["prefill_layout"]), (layout["decode"], layout)
        assert sum(count * own["tensor_parallel_size"] for count, own in roles if count) == 12
    assert {bool(layout["prefill"]) for layout in found["layouts"]} == {False, True}
    rates = [layout["estimate"]["requests_per_second"] for layout in found["layouts"]]
    assert found["best"]["estimate"]["requests_per_second"] >= max(rates) / 1.05 > 0

    monkeypatch.setattr(local_cluster, "serve_until_stopped", started.append)
    CliRunner().invoke(app, shlex.split(found["command"])[1:], catch_exceptions=False)
    [config], best = started, found["best"]
    assert (config.prefill, config.decode) == (best["prefill"], best["decode"])
    assert config.tensor_parallel_size == best["tensor_parallel_size"]
    assert (config.kv_cache_dtype, config.max_model_len) == ("fp8", 4096)
    assert (config.hf_overrides, config.address) == ({"rope_theta": 9}, "auto")


def test_a_tight_limit_on_gaps_favours_a_split_for_long_prompts(save):
    load = "--input-tokens", 7000, "--output-tokens", 64, "--gpus", 4, "--gpus-per-node", 1
    assert plan(save(LLAMA), *load, "--target-itl-ms", 7)["best"]["prefill"]
    assert not plan(save(LLAMA), *load, "--target-itl-ms", 300)["best"]["prefill"]


def test_limits_that_cannot_be_met_give_a_rate_of_zero_and_a_note(save):
    found = plan(save(LLAMA), "--target-itl-ms", 1)
    assert found["fits"] and found["best"]["estimate"]["requests_per_second"] == 0
    assert any("No layout meets the limits" in note for note in found["notes"])


def test_answers_of_one_token_have_no_gap_and_no_split(save):
    [layout] = plan(save(LLAMA), "--output-tokens", 1, "--gpus", 2, "--gpus-per-node", 1)["layouts"]
    assert layout["estimate"]["itl_ms"] is None and layout["estimate"]["requests_per_second"] > 10


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (LLAMA_70B, (), {"--quantization wint4", "--gpus 2"}),
        (
            LLAMA | {"max_position_embeddings": 65536},
            ("--gpu", "l4", "--max-model-len", 40000),
            {"--quantization fp8", "--kv-cache-dtype fp8", "--gpus 2", "--gpu h200"},
        ),
    ],
)
def test_each_remedy_makes_it_fit(save, config, flags, expected):
    found = plan(save(config), *flags)
    assert found["served"] and not found["fits"] and not found["command"]
    assert expected <= set(found["remedies"])
    for remedy in found["remedies"]:
        assert plan(save(config), *flags, *remedy.split(), "--target-itl-ms", 0.1)["fits"], remedy


def test_a_model_that_no_node_holds_spans_two(save):
    flags = "--gpu", "l4", "--gpu-memory-utilization", 0.7, *UNMET
    assert "--gpus 16" in plan(save(LLAMA_70B), *flags, "--gpus", 8)["remedies"]
    found = plan(save(LLAMA_70B), *flags, "--gpus", 16)
    assert "--tensor-parallel-size 16 " in found["command"]
    slower = plan(save(LLAMA_70B), *flags, "--gpus", 16, "--network-latency-us", 115)
    more = slower["best"]["estimate"]["itl_ms"] - found["best"]["estimate"]["itl_ms"]
    assert more == pytest.approx(2 * 80 * 0.1)  # two all-reduces a layer


def test_a_share_below_the_reserve_is_not_negative(save):
    assert "a rank has 0.0 GiB" in plan(save(LLAMA), "--gpu-memory-utilization", 0.001)["reason"]


@pytest.mark.parametrize(
    ("dtype", "length", "meaning"), [("fp8_e4m3", "auto", "fp8"), ("bfloat16", -1, "auto")]
)
def test_it_takes_vllms_values_as_serve_does(save, dtype, length, meaning):
    found = plan(save(LLAMA), *UNMET, "--kv-cache-dtype", dtype, "--max-model-len", length)
    assert found["sizes"] == plan(save(LLAMA), *UNMET, "--kv-cache-dtype", meaning)["sizes"]


def test_long_rope_needs_a_max_model_len_beyond_its_original_context(save):
    rope = {"rope_type": "longrope", "short_factor": [1] * 64, "long_factor": [2] * 64}
    folder = save(LLAMA | {"rope_scaling": rope, "original_max_position_embeddings": 512})
    with pytest.raises(TandemError, match=r"512 by default; .*--max-model-len of up to 8,192"):
        run(folder)
    assert plan(folder, *UNMET, "--max-model-len", "8K")["fits"]


def test_it_says_that_a_config_has_no_mtp_head(save):
    found = plan(save(LLAMA | {"num_nextn_predict_layers": 0}), *UNMET, "--speculative", "mtp")
    assert any("has no MTP head" in note for note in found["notes"])


def test_an_eagle3_head_is_counted_from_its_config(save, tmp_path):
    (head := tmp_path / "head").mkdir()
    save(head_config(LLAMA, 32000), "head/config.json")
    found = plan(save(LLAMA), *UNMET, "--speculative", "eagle3", "--mtp-weights", head)
    assert f"--speculative eagle3 --mtp-weights {head}" in found["command"]
    assert any("counted from its config.json" in note for note in found["notes"])


def test_odd_file_names(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-d").mkdir()
    long_name = "a" * 245 + ".json"
    save(LLAMA, "-d/config.json"), save(LLAMA, long_name)
    assert plan("./-d/config.json", *UNMET)["command"].startswith("tandem serve ./-d ")
    assert plan(long_name, *UNMET)["fits"]


def test_a_size_that_the_loader_refuses_is_listed_with_its_reason(save):
    config = LLAMA | {"num_attention_heads": 24, "num_key_value_heads": 8}
    found = plan(save(config), "--gpus", 3, "--target-itl-ms", 1)
    assert [size["problem"] is None for size in found["sizes"]] == [True, True, False]
    assert "does not divide the model's 8 KV heads" in found["sizes"][2]["problem"]


def test_a_file_goes_with_modelopts_settings_of_the_same_prefix(save):
    def weights(path):
        return plan(path, "--target-itl-ms", 1)["sizes"][0]["rank"]["weight_bytes"]

    folder = save(LLAMA, "a_config.json")
    save(LLAMA), save({"quantization": {"quant_algo": "FP8"}}, "a_hf_quant_config.json")
    assert weights(folder / "a_config.json") < 0.6 * weights(folder)
    assert weights(folder / "config.json") == weights(folder)


def test_of_a_hub_model_it_fetches_only_the_config(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert plan(SMOLLM)["command"].startswith(f"tandem serve {SMOLLM} ")
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu h1000", "--gpu 'h1000' is not known; give one of h100, h200"),
        ("--quantization int3", "--quantization 'int3' cannot be used"),
        ("--quantization awq", "--quantization awq needs a checkpoint in that format"),
        ("--max-model-len 1M", "--max-model-len is 1,048,576 but the model has 8,192"),
        ("--gpu-memory-utilization 1.5", "--gpu-memory-utilization is invalid"),
        ("--target-itl-ms nan", "--target-itl-ms is invalid"),
        ("--hf-overrides {", "--hf-overrides is invalid"),
        ("--tensor-parallel-size 3", "does not divide .* nearest layout that works is"),
        ("--max-model-len long", "--max-model-len is invalid: it must be a number"),
        ("--max-model-len 1000", "add up to 1,032, but --max-model-len is 1,000"),
        ("--input-tokens 9000", "add up to 9,008, but the model has 8,192 positions"),
    ],
)
def test_a_wrong_flag_is_named(save, flags, message):
    with pytest.raises(TandemError, match=message):
        run(save(LLAMA), *flags.split())


def test_a_wrong_path_or_a_damaged_file_is_an_error_and_no_verdict(tmp_path):
    (tmp_path / "cut.json").write_text("{")
    (tmp_path / "model.safetensors").touch()
    for name, message in {
        "": "has no config.json",
        "missing": "there is no folder",
        "missing.json": "there is no file",
        "cut.json": "cut.json is not valid JSON",
        "model.safetensors": "is no .json file",
    }.items():
        with pytest.raises(TandemError, match=message):
            run(tmp_path / name)
