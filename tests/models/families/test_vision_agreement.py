"""Whole models with towers against transformers in float32: positions and logits."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tandem import LLM, CompletionOutput, RequestOutput, SamplingParams, TandemError
from tandem.core.model_files import ModelFiles
from tandem.media.formats.videos import VideoFile
from tandem.models.loader.config_compare import require_same_architecture
from tandem.models.registry import read_architecture
from tests.engine.simulation import make_engine, run_alone
from tests.helpers import tiny_vision_models
from tests.helpers.agreement import TOLERANCE, assert_agrees
from tests.helpers.quantized.checkpoint import edit_tensors
from tests.helpers.tiny_models import EOS, SMALL_GEMMA4, VOCAB, edit_json
from tests.helpers.tiny_vision_models import (
    build_request,
    model_inputs,
    random_picture,
    random_tile,
    random_video,
    sample_requests,
    save_random_vision_model,
    tiny_vision_settings,
    with_gemma4_masks,
)
from tests.media.model_folders import add_processor, reference_processor
from tests.media.sample_media import encode_video, image, photo, user, video
from tests.ops.harness import Harness

GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SMALL = {"num_blocks": 64, "max_num_batched_tokens": 23, "max_num_seqs": 8, "max_model_len": 256}
BAIDU = {
    "model_type": "ernie4_5_moe_vl",
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "rope_3d": True,
    "freq_allocation": 10,
    "tie_word_embeddings": True,
    "moe_num_experts": [8, 8],
    "moe_intermediate_size": [72, 40],
    "moe_layer_start_index": [1, 1],
    "moe_layer_end_index": [3, 2],
    "moe_k": 8,
    "moe_num_shared_experts": 2,
    "moe_use_aux_free": True,
    "spatial_conv_size": 2,
    "temporal_conv_size": 2,
    "vision_config": {"depth": 2, "embed_dim": 160, "num_heads": 2, "mlp_ratio": 1.25},
}


def ernie_requests():
    rng = np.random.default_rng(0)
    wide, tall = random_picture(rng, 1, 3, 9), random_picture(rng, 1, 7, 2)
    long, brief = random_video(rng, 6, 2, 3), random_video(rng, 1, 4, 4)
    prompts = [
        [5, 6, 7],
        [wide],
        [*range(30), tall, 8, wide, 9, 10],
        [4, long, 11, 12],  # time reaches further than rows and columns
        [brief, tall, long, random_picture(rng, 1, 1, 1), 13],
    ]
    return [build_request(parts, **GREEDY) for parts in prompts]


def assert_answers_agree(model, requests, answers, tolerance, share=1):
    by_prompt = {request.tokens: request for request in requests}

    def reference(ids):
        request = by_prompt[tuple(ids[0, : -GREEDY["max_tokens"]].tolist())]
        return model(ids, **model_inputs(model, request, ids[0]))

    results = [
        RequestOutput(list(request.tokens), [CompletionOutput("", *answer)])
        for request, answer in zip(requests, answers, strict=True)
    ]
    assert_agrees(reference, results, tolerance, share)


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    """Every expert is chosen, so that bfloat16 has no near tie to break the other way."""
    folder = tmp_path_factory.mktemp("ernie")
    model = tiny_vision_models.save_random_ernie_vl(folder, text={"moe_k": 8})
    return SimpleNamespace(folder=folder, model=model, requests=ernie_requests())


def test_ernie_agrees_on_images_and_video(ernie, backend):
    answers = run_alone(make_engine(ernie.folder, device=backend.device, **SMALL), ernie.requests)
    assert_answers_agree(ernie.model, ernie.requests, answers, TOLERANCE[backend.device])


def test_ernie_agrees_when_each_kind_of_token_chooses_among_its_experts(tmp_path, backend):
    model, requests = tiny_vision_models.save_random_ernie_vl(tmp_path), ernie_requests()
    answers = run_alone(make_engine(tmp_path, device=backend.device, **SMALL), requests)
    share = 1 if backend.device == "cpu" else 0.9
    assert_answers_agree(model, requests, answers, TOLERANCE[backend.device], share)


def test_idefics3_agrees(tmp_path, backend):
    model, rng = tiny_vision_models.save_random_idefics3(tmp_path), np.random.default_rng(0)
    tiles = [random_tile(rng) for _ in range(4)]
    prompts = [[5, 6], [tiles[0]], [*range(20), *tiles, 7], [8, tiles[2], 9, tiles[2], 10]]
    requests = [build_request(parts, **GREEDY) for parts in prompts]
    answers = run_alone(make_engine(tmp_path, device=backend.device, **SMALL), requests)
    assert_answers_agree(model, requests, answers, TOLERANCE[backend.device])
    assert ModelFiles.of(tmp_path).end_tokens == {EOS}


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen3_vl", {}),
        ("qwen3_vl_moe", {"num_experts_per_tok": 8}),
        ("qwen3_5", {}),
        ("qwen3_5_moe", {"num_experts_per_tok": 8}),
        ("gemma3", {}),
        ("gemma4", {}),
        ("gemma4", {"use_bidirectional_attention": None}),
        ("gemma4_unified", {}),
        ("gemma4_unified", {"use_bidirectional_attention": None}),
    ],
)
def test_qwen_and_gemma_agree_in_chunks_shorter_than_a_picture(tmp_path, backend, family, text):
    model = save_random_vision_model(tmp_path, tiny_vision_settings(family, text))
    requests = sample_requests(model, **GREEDY)
    engine = make_engine(tmp_path, device=backend.device, **SMALL | {"num_blocks": 256})
    assert_answers_agree(model, requests, run_alone(engine, requests), TOLERANCE[backend.device])


def test_a_small_gemma4_agrees_with_its_clipped_tower(tmp_path, backend):
    """A picture's tokens take the per-layer embedding of the padding token."""
    text = SMALL_GEMMA4 | {"use_bidirectional_attention": None, "pad_token_id": 7}
    tower = {"use_clipped_linears": True, "standardize": False}
    model = save_random_vision_model(tmp_path, tiny_vision_settings("gemma4", text, tower))
    requests = sample_requests(model, **GREEDY)
    engine = make_engine(tmp_path, device=backend.device, **SMALL | {"num_blocks": 256})
    assert_answers_agree(model, requests, run_alone(engine, requests), TOLERANCE[backend.device])

    bound = "model.vision_tower.encoder.layers.0.mlp.up_proj.input_max"
    edit_tensors(tmp_path, {bound: torch.tensor(torch.nan)})
    with pytest.raises(TandemError, match="input_max has 1 of 1 values that are NaN"):
        make_engine(tmp_path, device=backend.device, **SMALL)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4", "gemma4_unified"])
def test_a_chat_agrees_from_its_files_to_its_logprobs(tmp_path, backend, family):
    """The frames have a size that needs no scaling, which transformers does with torchvision."""
    model = save_random_vision_model(tmp_path, tiny_vision_settings(family))
    processor, images = reference_processor(add_processor(tmp_path)), [photo(150, 90), photo(7, 20)]
    if family == "gemma4_unified":  # it would scale these with torchvision too
        images = [photo(120, 84), photo(60, 168)]
    ours = ["What", image(images[0]), image(images[1]), "is"]
    theirs, media = ["What", *[{"type": "image"}] * 2, "is"], {"images": [images]}
    if family == "qwen3_vl":
        data = encode_video([photo(96, 64, seed) for seed in range(4)])
        media["videos"] = [torch.tensor(np.stack([*VideoFile(data).frames(range(4))]))]
        media["video_metadata"] = [{"total_num_frames": 4, "fps": 10.0}]
        ours, theirs = [*ours, video(data)], [*theirs, {"type": "video"}]
    text = processor.apply_chat_template([user(*theirs)], add_generation_prompt=True)
    inputs = dict(processor(text=text, return_tensors="pt", **media))
    llm = LLM(tmp_path, device=backend.device, **SMALL | {"num_blocks": 256})

    [result] = llm.chat([user(*ours)], SamplingParams(**GREEDY))

    assert [result.prompt_token_ids] == inputs.pop("input_ids").tolist()
    inputs = {key: value for key, value in inputs.items() if torch.is_tensor(value)}
    del inputs["attention_mask"]
    [types] = [key for key in inputs if key.endswith("token_type_ids")]
    inputs[types] = torch.nn.functional.pad(inputs[types], (0, GREEDY["max_tokens"]))
    inputs = with_gemma4_masks(model.config, inputs)
    assert_agrees(lambda ids: model(ids, **inputs), [result], TOLERANCE[backend.device])


def test_the_devices_positions_are_transformers_own(ernie, backend):
    engine = make_engine(ernie.folder, device=backend.device, **SMALL)
    scheduler, rig, step = (
        engine.scheduler,
        Harness(engine.pool.device),
        engine.runner.bound.buffers,
    )
    for request in ernie.requests:
        scheduler.pool.reset_cache()
        scheduler.add(request)
        scheduler.start(*scheduler.admit())
        seen = []
        while scheduler.running:
            engine.step()
            seen += rig.get(step.coordinates)[: rig.get(step.offsets)[1]].tolist()
        ids = torch.tensor([[*request.tokens, *[0] * (GREEDY["max_tokens"] - 1)]])
        inputs = model_inputs(ernie.model, request, ids[0])
        assert seen == ernie.model.model.get_rope_index(ids, **inputs)[0][:, 0].T.tolist()


def test_baidus_flat_config_gives_the_same_bits(ernie, tmp_path):
    shutil.copytree(ernie.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps(BAIDU))
    flat, nested = (
        run_alone(make_engine(folder, **SMALL), ernie.requests[-1:])
        for folder in (tmp_path, ernie.folder)
    )
    assert flat == nested


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freq_allocation": 11}, "must add up to 32"),
        ({"rope_scaling": {"type": "default", "mrope_section": [12, 10, 10]}}, "first two equal"),
        ({"moe_num_experts": [8, 16]}, "must agree in layers and number"),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(tmp_path, changes, message):
    edit_json(tmp_path / "config.json", **BAIDU | changes)
    with pytest.raises(TandemError, match=message):
        read_architecture(tmp_path)


def test_new_weights_for_another_tower_are_refused(ernie, tmp_path):
    shutil.copytree(ernie.folder, tmp_path, dirs_exist_ok=True)
    running = read_architecture(ernie.folder)
    require_same_architecture(read_architecture(tmp_path), running, tmp_path)
    edit_json(tmp_path / "preprocessor_config.json", image_mean=0.1)
    with pytest.raises(TandemError, match="tower is"):
        require_same_architecture(read_architecture(tmp_path), running, tmp_path)
