"""The settings that replace a model's files or override what they say."""

import json
import pickle
import shutil

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tandem import LLM, SamplingParams, TandemError
from tandem.core.config import EngineConfig, TrainConfig
from tandem.core.model_files import read_config
from tandem.engine.spec_resolution import resolve_spec
from tandem.models.registry import read_architecture
from tandem.models.rope import RopeConfig
from tandem.training.train_mtp import _engine_config
from tests.cluster.controller.test_reload import reloaded
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.chat_tokenizer import TEMPLATE, THINK, add_tokenizer
from tests.helpers.tiny_models import EOS, edit_json, save_random_model
from tests.helpers.tiny_vision_models import save_random_idefics3
from tests.text.test_input_processor import make_request, split_reasoning

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 2.0}
GREEDY = SamplingParams(temperature=0, max_tokens=10, ignore_eos=True)


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def spec_of(folder, **settings):
    """As another process gets it."""
    spec = resolve_spec(EngineConfig.checked(model=str(folder), **settings), "cpu")
    return pickle.loads(pickle.dumps(spec))


@pytest.mark.parametrize(
    ("overrides", "ranks"),
    [({"rope_parameters": YARN | {"rope_theta": 777}}, 1), ({"rope_scaling": YARN}, 2)],
)
def test_yarn_by_override_extends_the_context_as_in_transformers(tmp_path, overrides, ranks):
    sizes = {"max_position_embeddings": 40, "rope_parameters": {"rope_theta": 777.0}}
    save_random_model(tmp_path, "qwen3", **sizes)
    settings = {"device": "cpu", "max_model_len": 128, "tensor_parallel_size": ranks}
    with pytest.raises(TandemError, match=r"has 40 positions; .*--hf-overrides"):
        LLM(tmp_path, **settings)
    llm = LLM(tmp_path, hf_overrides=json.dumps(overrides), num_blocks=16, **settings)
    config = AutoConfig.from_pretrained(tmp_path, rope_parameters=YARN | {"rope_theta": 777.0})
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, config=config)
    assert_agrees(reference, llm.generate(list(range(3, 113)), GREEDY), TOLERANCE["cpu"])


def test_an_override_changes_the_fingerprint_only_if_it_changes_the_arithmetic(tiny_llama):
    def fingerprint(**overrides):
        llm = LLM(tiny_llama, device="cpu", num_blocks=8, hf_overrides=overrides)
        return llm._engine.fingerprint

    assert fingerprint(rope_theta=10000) == fingerprint() != fingerprint(rope_theta=500)


@pytest.mark.parametrize(
    "stored",
    [
        {"rope_parameters": LINEAR | {"rope_theta": 777}},
        {
            "rope_parameters": None,
            "rope_scaling": {"type": "linear", "factor": 2},
            "rope_theta": 777,
        },
    ],
    ids=["newer", "older"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_parameters": YARN}, ("yarn", 4, 777)),
        ({"rope_scaling": {"type": "yarn", "factor": 3}}, ("yarn", 3, 777)),
        ({"rope_scaling": YARN | {"rope_theta": 5}}, ("yarn", 4, 5)),
        ({"rope_theta": 5}, ("linear", 2, 5)),
        ({"rope_scaling": None}, ("default", 1, 777)),
    ],
)
def test_an_override_of_rope_wins_however_either_is_spelled(folder, stored, overrides, expected):
    edit_json(folder / "config.json", **stored)
    rope = RopeConfig.of(read_architecture(folder, overrides).config)
    assert (rope.rope_type, rope.factor, rope.rope_theta) == expected


def test_overrides_reach_nested_configs(tmp_path):
    save_random_idefics3(tmp_path, text={"rope_parameters": LINEAR | {"rope_theta": 777.0}})
    own = read_architecture(tmp_path)

    def rope(overrides):
        architecture = read_architecture(tmp_path, overrides)
        assert architecture.tower == own.tower
        config = RopeConfig.of(architecture.config)
        return config.rope_type, config.factor, config.rope_theta

    assert rope({"text_config": {"rope_parameters": {"factor": 8}}}) == ("linear", 8, 777)
    assert rope({"text_config": {"rope_scaling": {"type": "yarn"}}}) == ("yarn", 2, 777)
    assert rope({"rope_scaling": YARN}) == ("yarn", 4, 777)
    vision = read_config(tmp_path)["vision_config"] | {"patch_size": 7}
    assert read_config(tmp_path, {"vision_config": {"patch_size": 7}})["vision_config"] == vision


def test_overrides_hold_for_text_a_wake_up_and_training(tiny_llama, folder, tmp_path):
    overrides = {"rope_scaling": YARN, "eos_token_id": 7, "max_position_embeddings": 200}
    assert spec_of(folder, hf_overrides=overrides).renderer().limits(1).end_tokens == {7, EOS}
    assert reloaded(tiny_llama, folder, hf_overrides=overrides).folder == folder
    config = TrainConfig(model=str(folder), out=tmp_path, hf_overrides=overrides, device="cpu")
    engine = _engine_config(config)
    assert (engine.max_model_len, engine.hf_overrides) == (200, overrides)


def test_settings_that_do_not_apply_are_pointed_out(folder, capsys):
    spec_of(folder, hf_overrides={"rope_scaling": YARN})
    assert not capsys.readouterr().err
    spec_of(folder, revision="v2", hf_overrides={"rope_scalling": YARN})
    first, second = capsys.readouterr().err.splitlines()
    assert "--revision does not apply" in first and "'rope_scalling', which config" in second


def test_the_tokenizer_and_its_template_come_from_another_folder(folder, tmp_path, monkeypatch):
    (other := tmp_path / "words").mkdir()
    for place, first in ((other, "<think>"), (folder, "<pad>")):
        (add_tokenizer(place) / "chat_template.jinja").write_text(first + TEMPLATE)
    (folder / "tokenizer.json").write_text("damaged")
    monkeypatch.chdir(tmp_path)
    spec = spec_of(folder, tokenizer="words")
    monkeypatch.chdir(folder)
    assert make_request(spec.renderer()).tokens[0] == THINK
    assert make_request(reloaded(folder, tmp_path, tokenizer=other).renderer()).tokens[0] == THINK
    spec = spec_of(folder, tokenizer=other)
    shutil.rmtree(other)  # an actor's node lacks it, which must not wait for the first grammar
    with pytest.raises(TandemError, match="--tokenizer: there is no folder"):
        spec.fetch_and_build()


@pytest.mark.parametrize(
    ("choice", "overrides", "sampling", "end_token", "limit"),
    [
        ("auto", {}, {"temperature": 0, "top_k": 5, "max_tokens": 30}, 7, None),
        ("auto", {"temperature": 2}, {"temperature": 2, "top_k": 5, "max_tokens": 30}, 7, None),
        ("auto", {"top_k": None, "max_new_tokens": 9}, {"temperature": 0, "max_tokens": 9}, 7, 9),
        ("vllm", {}, {}, 7, None),
        ("vllm", {"top_p": 0.5, "eos_token_id": 9}, {"top_p": 0.5}, 9, None),
        ("other", {}, {"min_p": 0.1, "max_tokens": 20}, 8, 20),
    ],
)
def test_generation_config(
    folder, tmp_path, monkeypatch, choice, overrides, sampling, end_token, limit
):
    own = {"do_sample": False, "top_k": 5, "max_new_tokens": 30, "eos_token_id": 7}
    edit_json(folder / "generation_config.json", **own)
    (other := tmp_path / "other").mkdir()
    edit_json(other / "generation_config.json", min_p=0.1, max_new_tokens=20, eos_token_id=8)
    monkeypatch.chdir(tmp_path)
    spec = spec_of(folder, generation_config=choice, override_generation_config=overrides)
    shutil.rmtree(other)  # as on another node
    renderer = spec.renderer()
    assert (renderer.sampling_defaults, renderer.max_output_tokens) == (sampling, limit)
    assert renderer.limits(1).end_tokens == {EOS, end_token}


def test_an_overridden_max_new_tokens_limits_every_request(folder):
    spec = spec_of(add_tokenizer(folder), override_generation_config={"max_new_tokens": 9})
    for asked, given in ((None, 9), (4, 4), (5000, 9)):
        assert make_request(spec.renderer(), max_tokens=asked).params.max_tokens == given


def test_a_reasoning_parser_picks_the_tags(folder):
    edit_json(add_tokenizer(folder) / "added_tokens.json", **{"[THINK]": 275, "[/THINK]": 276})
    for parser, text in (("mistral", "[THINK]no[/THINK]yes"), ("qwen3", "<think>no</think>yes")):
        renderer = spec_of(folder, reasoning_parser=parser).renderer()
        assert list(split_reasoning(renderer, make_request(renderer), text)) == ["no", "yes"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hf_overrides": "{'a': 1}"}, "--hf-overrides is invalid: it must be a JSON object"),
        ({"hf_overrides": "[1]"}, "--hf-overrides is invalid"),
        ({"hf_overrides": lambda config: config}, "--hf-overrides is invalid"),
        ({"hf_overrides": {"a": {1, 2}}}, "--hf-overrides is invalid: it must be a JSON object"),
        ({"hf_overrides": {"rope_scaling": "yarn"}}, "rope_parameters is invalid.*'yarn'"),
        ({"hf_overrides": {"architectures": ["LlamaForTokenClassification"]}}, "scores text"),
        ({"tokenizer": "/no/such"}, "--tokenizer: there is no folder /no/such"),
        ({"tokenizer": "."}, r"--tokenizer: \. has none of tokenizer\.json"),
        ({"generation_config": "none"}, "must be auto, vllm or a folder .* got 'none'"),
        ({"override_generation_config": {"max_tokens": 9}}, "cannot set 'max_tokens', only temp"),
        ({"override_generation_config": {"top_p": 7}}, "override-generation-config: top_p is inv"),
        ({"reasoning_parser": "granite"}, "must be one of deepseek_r1, .*; got 'granite'"),
        ({"reasoning_parser": "seed_oss"}, "seed_oss needs the tokens <seed:think> and"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(
    folder, tmp_path, monkeypatch, settings, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TandemError, match=message):
        LLM(add_tokenizer(folder), device="cpu", **settings)
