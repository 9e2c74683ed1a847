"""Adapters as people save them, and those that are refused."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tandem import LLM, LoRARequest, RequestError, SamplingParams, TandemError
from tandem.models.lora.adapter import read_adapter
from tandem.models.registry import read_architecture
from tests.helpers.adapters import request_for, save_adapter
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.tiny_models import edit_json, save_random_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
GREEDY = SamplingParams(temperature=0, max_tokens=6)
SMALL = {"device": "cpu", "num_blocks": 8}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("base"), "llama")


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, enable_lora=True, **SMALL)


@pytest.fixture
def folder(tmp_path, base):
    save_adapter(tmp_path / "pirate", base)
    return tmp_path / "pirate"


def edit(folder, change):
    save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)


def assert_refused(llm, folder, message):
    before = llm.generate([5], GREEDY)
    with pytest.raises(RequestError, match=f"the adapter '{folder.name}': .*{message}"):
        llm.generate([5], GREEDY, lora_request=request_for(folder))
    assert llm.generate([5], GREEDY) == before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, r"use_dora True \(DoRA\)"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save \['lm_head'\]"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head.*merge_and_unload"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.*merge_and_unload"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"r": 17}, "rank 17, but --max-lora-rank is 16"),
        ({"rank_pattern": {"down_proj": 32}}, r"down_proj\.lora_A.* rank 32"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_what_is_not_applied_is_refused_by_name(llm, base, tmp_path, config, message):
    save_adapter(tmp_path, base, **config)
    assert_refused(llm, tmp_path, message)


@pytest.mark.parametrize(
    ("family", "sizes", "message"),
    [
        ("llama", {"hidden_size": 64}, r"has shape \[128, 200\]|in this model"),
        ("llama", {"num_hidden_layers": 3}, "this model has 2 layers"),
        ("llama", {"num_hidden_layers": 1}, "the adapter has 1 and this model 2"),
        ("phi3", {"hidden_size": 128}, "has no such matrix|in this model"),
    ],
)
def test_an_adapter_for_another_base_is_refused(llm, tmp_path, family, sizes, message):
    other = save_random_model(tmp_path, family, **sizes)
    save_adapter(tmp_path / "other", other, target_modules=["down_proj", "q_proj", "qkv_proj"])
    assert_refused(llm, tmp_path / "other", f"({message}).*for another base model")


def test_an_adapter_of_experts_is_refused(tmp_path):
    model = save_random_model(tmp_path, "qwen3_moe")
    llm, folder = LLM(tmp_path, enable_lora=True, **SMALL), tmp_path / "experts"
    save_adapter(folder, model, target_parameters=["mlp.experts.down_proj"])
    assert_refused(llm, folder, r"target_parameters .*\(experts")
    # As it was saved while each expert was a module.
    save_adapter(folder, model)
    expert = QUERY.replace("self_attn.q_proj", "mlp.experts.3.up_proj")
    halves = {"lora_A": torch.ones(8, 128), "lora_B": torch.ones(72, 8)}
    edit(folder, lambda tensors: tensors | {f"{expert}.{n}.weight": x for n, x in halves.items()})
    assert_refused(llm, folder, r"experts\.3\.up_proj.* no adapter to experts")


def without(name):
    return lambda tensors: {n: x for n, x in tensors.items() if n != name}


def as_pickle(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()


A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
DAMAGE = {
    "lacks lora_B": lambda f: edit(f, without(B)),
    "NaN": lambda f: edit(f, lambda tensors: tensors | {B: tensors[B] * torch.nan}),
    r"lora_A of \[0\]": lambda f: edit(f, lambda tensors: tensors | {A: torch.ones(0)}),
    "is I32": lambda f: edit(f, lambda tensors: tensors | {A: tensors[A].int()}),
    "adapts none": lambda f: edit(f, lambda _: {}),
    "is damaged": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-9]),
    f"has no {WEIGHTS}": lambda f: (f / WEIGHTS).unlink(),
    "adapter_model.bin, a pickle.*save_file": as_pickle,
    f"has no {CONFIG}": lambda f: (f / CONFIG).unlink(),
    "there is no folder": shutil.rmtree,
    "not valid JSON": lambda f: (f / CONFIG).write_text("{"),
    "gives it the rank 4": lambda f: edit_json(f / CONFIG, r=4),
    "lora_alpha": lambda f: edit_json(f / CONFIG, lora_alpha="much"),
    "no regular expression": lambda f: edit_json(f / CONFIG, alpha_pattern={"(": 2}),
    "peft_type 'IA3'": lambda f: edit_json(f / CONFIG, peft_type="IA3"),
    "the variant 'use_later'": lambda f: edit_json(f / CONFIG, use_later=True),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_files_are_named(llm, folder, message):
    DAMAGE[message](folder)
    assert_refused(llm, folder, message)


def renamed(old, new):
    return lambda f: edit(f, lambda tensors: {n.replace(old, new): x for n, x in tensors.items()})


FORMS = {
    "in bfloat16": lambda f: edit(f, lambda all: {n: x.bfloat16() for n, x in all.items()}),
    "with the adapter's name": renamed(".weight", ".default.weight"),
    "without PEFT's prefix": renamed("base_model.model.", ""),
    "with a byte order mark": lambda f: (f / CONFIG).write_text((f / CONFIG).read_text(), "utf-16"),
    "with other tools' keys": lambda f: edit_json(f / CONFIG, unsloth_fixed=True, use_later=False),
    "with nulls": lambda f: edit_json(f / CONFIG, rank_pattern=None, use_rslora=None),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_an_adapter_are_the_same_adapter(tiny_llama, folder, form):
    clean = read_adapter(folder, read_architecture(tiny_llama), 16).digest
    FORMS[form](folder)
    assert read_adapter(folder, read_architecture(tiny_llama), 16).digest == clean
    edit_json(folder / CONFIG, lora_alpha=17) if form == "with nulls" else edit(folder, doubled)
    assert read_adapter(folder, read_architecture(tiny_llama), 16).digest != clean


def doubled(tensors):
    return tensors | {name: 2 * tensors[name] for name in sorted(tensors)[:1]}


def test_a_folder_as_the_model_is_its_base_with_the_adapter(llm, tiny_llama, base, tmp_path):
    save_adapter(folder := tmp_path / "wide", base, r=32)
    with pytest.raises(TandemError, match=r"base_model_name_or_path is empty.*--lora-modules"):
        LLM(folder, **SMALL)
    edit_json(folder / CONFIG, base_model_name_or_path=str(tiny_llama))
    with pytest.raises(TandemError, match="rank 32, but --max-lora-rank is 16"):
        LLM(folder, max_lora_rank=16, **SMALL)
    by_request = LLM(tiny_llama, enable_lora=True, max_lora_rank=32, **SMALL)
    expected = by_request.generate([5, 6], GREEDY, lora_request=request_for(folder))
    assert LLM(folder, **SMALL).generate([5, 6], GREEDY) == expected != llm.generate([5, 6], GREEDY)

    shutil.copy(tiny_llama / "config.json", add_tokenizer(folder))  # as some trainers leave it
    assert LLM(folder, **SMALL).generate("hello", GREEDY)[0].outputs[0].text
    shutil.copy(tiny_llama / "model.safetensors", folder)
    edit_json(folder / CONFIG, base_model_name_or_path="/gone")
    with pytest.raises(TandemError, match="may be merged into it already"):
        LLM(folder, **SMALL)
    edit_json(folder / CONFIG, base_model_name_or_path=str(folder))
    [beside] = (own := LLM(folder, **SMALL)).generate([5, 6], GREEDY)
    assert beside.outputs[0].token_logprobs == expected[0].outputs[0].token_logprobs
    edit_json(folder / CONFIG, lora_alpha=1)
    assert own.generate([5, 6], GREEDY) == LLM(folder, **SMALL).generate([5, 6], GREEDY) != [beside]


def test_a_request_needs_room_for_adapters(llm, tiny_llama, folder):
    with pytest.raises(RequestError, match="enable_lora=True"):
        LLM(tiny_llama, **SMALL).generate([5], lora_request=request_for(folder))
    with pytest.raises(RequestError, match=r"must be a tandem\.LoRARequest"):
        llm.generate([5], lora_request="pirate")
    with pytest.raises(RequestError, match="2 lora_request for 1 prompts"):
        llm.generate([5], lora_request=[LoRARequest("a"), None])
