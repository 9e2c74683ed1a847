"""The quick checks over all published configs, and the whole benchmark for a few."""

import json
from collections import Counter

import pytest

from benchmarks.accuracy.published_configs import compare, find_configs, find_refusal, read_configs
from tandem.models.registry import config_notices
from tests.helpers import shrunken_models
from tests.helpers.tiny_models import edit_json


@pytest.fixture(scope="module")
def configs():
    if not (folder := find_configs()):
        pytest.skip("aiconfigurator-core is not installed; `make test` installs it")
    return {config.name: config for config in read_configs(folder)}


def test_46_are_accepted_and_sparse_attention_and_mamba_are_refused_by_name(configs):
    refusals = [find_refusal(config) for config in configs.values()]
    features = ("sparse attention", "Mamba")
    named = Counter(name for text in refusals if text for name in features if name in text)
    assert (len(refusals), refusals.count(None)) == (89, 46)
    assert named == {"sparse attention": 22, "Mamba": 9}


def test_no_accepted_config_gets_a_notice(configs, tmp_path):
    for config in configs.values():
        if not find_refusal(config):
            (tmp_path / "config.json").write_text(json.dumps(config.settings))
            assert config_notices(tmp_path) == [], config.name


@pytest.mark.parametrize(
    "name", ["moonshotai/Kimi-K2-Instruct", "nvidia/Qwen3.6-27B-NVFP4", "openai/gpt-oss-20b"]
)
def test_a_shrunken_model_agrees(configs, name):
    assert compare(configs[name], {})[0] == "served"


def test_a_model_that_differs_in_one_switch_is_not_counted(configs, monkeypatch):
    def save_with_a_wider_window(folder, settings, modelopt_file):
        model = save(folder, settings, modelopt_file)
        edit_json(folder / "config.json", sliding_window=settings["sliding_window"] + 1)
        return model

    save = shrunken_models._save
    monkeypatch.setattr(shrunken_models, "_save", save_with_a_wider_window)
    assert compare(configs["openai/gpt-oss-20b"], {})[0] == "DISAGREES"
