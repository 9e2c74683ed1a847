"""Settings files that were written for `vllm serve --config`."""

import re
from pathlib import Path

import pytest
import yaml

from tandem.core.config import ServeConfig, TrainConfig
from tests.compatibility.probe import read_settings

FILE = """\
model: org/m
served-model-name: [1.10, "b, c"]
max_model_len: 8K
trust-remote-code: true
enable-lora: false
lora-modules: [{name: a, path: x, base_model_name: m}, b=y]
disable-log-requests: false
no-enable-prefix-caching: true
dtype: bfloat16
ssl-keyfile:
api-key: [007]
allowed-origins:
  - https://App.test/
limit-mm-per-prompt: {image: 2}
speculative-config:
  method: ngram
  num_speculative_tokens: 3
hf-overrides: {"rope_theta": 1e6, "name": "1e6", "layers": [1, 2], "tied": false}
compilation-config:
  pass_config: {fuse: true}
"""
OVERRIDES = {"rope_theta": 1e6, "name": "1e6", "layers": [1, 2], "tied": False}


def test_a_file_may_have_vllms_keys_lists_and_sections(serve):
    assert serve("", FILE) == ServeConfig(
        model="org/m",
        served_model_name=["1.10", "b, c"],
        lora_modules=("a=x", "b=y"),
        max_model_len=8192,
        enable_prefix_caching=False,
        api_key="007",
        allowed_origins="https://app.test",
        limit_mm_per_prompt="image=2",
        speculative="ngram",
        num_speculative_tokens=3,
        hf_overrides=OVERRIDES,
    )
    [notice] = serve.stderr.splitlines()
    assert "trust-remote-code" in notice and "compilation-config" in notice


def test_flags_override_the_file_by_whichever_name(serve):
    flags = "--model mine --speculative mtp --max-model-len auto --enable-prefix-caching"
    config = serve(f"{flags} --rope-theta 5", FILE)
    assert (config.model, config.speculative, config.max_model_len) == ("mine", "mtp", None)
    assert config.enable_prefix_caching and config.hf_overrides == OVERRIDES | {"rope_theta": 5}
    assert serve("m -sc.method ngram", "speculative: mtp").speculative == "ngram"
    assert serve("m -pp 1", "pipeline-parallel-size: 2") == ServeConfig(model="m")
    config = serve("""m --hf-overrides '{"a": 1}'""", "rope-scaling: {factor: 2}")
    assert config.hf_overrides == {"a": 1, "rope_scaling": {"factor": 2}}


def test_with_a_file_a_last_value_is_the_model_only_if_it_looks_like_one(serve):
    config = serve("--served-model-name a b c", "model: org/m")
    assert (config.model, config.served_model_names, serve.stderr) == ("org/m", (*"abc",), "")
    config = serve("--served-model-name a b org/other", "model: org/m")
    assert (config.model, config.served_model_names) == ("org/other", ("a", "b"))
    assert "taken as MODEL" in serve.stderr
    assert len(serve("--allowed-origins http://a.test http://b.test", "model: m").origins) == 2


@pytest.mark.parametrize("file", [None, "model: other", "port: 8000"])
@pytest.mark.parametrize("name", ["served_model_name", "api_key", "allowed_media_domains"])
def test_two_words_after_a_flag_that_once_took_one_are_its_value_and_the_model(serve, name, file):
    config = serve(f"--{name.replace('_', '-')} hush.test m", file)
    assert config == ServeConfig(model="m", **{name: "hush.test"})
    assert "taken as MODEL, where vLLM" in serve.stderr and "hush" not in serve.stderr


BOMB = "".join(f"\n  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(12))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pipeline-parallel-size: 2", "pipeline-parallel-size '2' cannot be used"),
        ("api-key: [a, b]", "api-key cannot be used: it has 2 keys"),
        ("lora-modules: [{name: a}]", "lora-modules is invalid"),
        ("enforce-eager: maybe", "enforce-eager is invalid: it must be true or false"),
        ("speculative-config.method: eagle", "method of speculative-config 'eagle' cannot"),
        ("served-model-name: {a: b}", "served-model-name is invalid"),
        ("max-model-len: [1, 2]", "max-model-len is invalid"),
        ("hf-overrides: [1]", "hf-overrides is invalid"),
        ("hf-overrides: {a: .nan}", "hf-overrides must be a value that JSON can hold"),
        ("hf-overrides: &a {a: *a}", "hf-overrides must be a value that JSON can hold"),
        ("hf-overrides: {a: !!python/name:os.sep ''}", "hf-overrides must be a value that JSON"),
        ("hf-overrides: {a: !!bool x}", "hf-overrides has a value that does not fit"),
        ("hf-overrides: {a: !!int ''}", "hf-overrides has a value that does not fit"),
        ("hf-overrides: {a: !!timestamp x}", "hf-overrides has a value that does not fit"),
        pytest.param(f"hf-overrides:\n  a0: &a0 x{BOMB}", "hf-overrides .* more than", id="bomb"),
    ],
)
def test_a_refusal_names_the_line(serve, line, message):
    assert re.search(rf"config\.yaml, line 2: {message}", serve.error("", f"model: m\n{line}\n"))


def test_training_takes_json_settings_as_a_flag_and_as_a_section(tmp_path):
    (path := tmp_path / "train.yaml").write_text("model: m\nout: o\nhf-overrides: {a: 1e3}")
    assert read_settings("train-mtp", "--config", path)["hf_overrides"] == {"a": 1000}
    flag = ["--hf-overrides", '{"b": 2}']
    assert read_settings("train-mtp", "--config", path, *flag)["hf_overrides"] == {"b": 2}


@pytest.mark.parametrize(("command", "kind"), [("serve", ServeConfig), ("train-mtp", TrainConfig)])
def test_the_example_settings_give_every_key_another_value(command, kind, tmp_path):
    examples = Path(__file__).parents[2] / "compatibility/example_settings.yaml"
    example = yaml.safe_load(examples.read_text())[command]
    (path := tmp_path / "all.yaml").write_text(yaml.safe_dump(example))
    values = read_settings(command, "--config", path)
    assert [
        name for name, field in kind.model_fields.items() if values[name] == field.default
    ] == []
