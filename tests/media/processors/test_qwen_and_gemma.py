"""The tokens and pixels of Qwen3-VL, Gemma 3 and Gemma 4, against transformers' processors."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tandem.core.errors import RequestError, TandemError
from tandem.core.model_files import ModelFiles
from tandem.core.pictures import MAX_PATCHES
from tandem.media.formats.videos import VideoFile
from tandem.media.processors.registry import load_processor
from tests.helpers.tiny_models import edit_json
from tests.helpers.tiny_vision_models import (
    IMAGE,
    VIDEO,
    gemma4_inputs,
    idefics3_inputs,
    qwen_inputs,
    tiny_vision_settings,
)
from tests.media.conftest import InputPipeline
from tests.media.model_folders import add_processor, reference_processor
from tests.media.processors.test_against_transformers import SIZES, noise, picture_positions
from tests.media.sample_media import encode_video, image, photo, user, video

PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 32}
LEVEL = 2 / 255  # of a color, once it is normalized to between -1 and 1


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    from transformers import AutoConfig

    found = {}
    for family in ("qwen3_vl", "gemma3", "gemma4", "gemma4_unified"):
        config = AutoConfig.for_model(**tiny_vision_settings(family))
        config.save_pretrained(folder := tmp_path_factory.mktemp(family))
        pipeline, reference = (
            InputPipeline(add_processor(folder), 9000),
            reference_processor(folder),
        )
        found[family] = SimpleNamespace(
            folder=folder, config=config, pipeline=pipeline, reference=reference
        )
    return found


def check_tokens(model, request, parts, **inputs):
    """Returns all that transformers' processor gives."""
    text = model.reference.apply_chat_template([user(*parts)], add_generation_prompt=True)
    expected = model.reference(text=text, return_tensors="pt", **inputs)
    [ids] = expected["input_ids"].numpy()
    assert request.tokens == tuple(ids)
    assert picture_positions(request) == list(np.flatnonzero(np.isin(ids, [IMAGE, VIDEO])))
    return expected


@pytest.mark.parametrize(
    ("family", "mm_kwargs"),
    [
        ("qwen3_vl", {}),
        ("qwen3_vl", {"size": {"shortest_edge": 20_000, "longest_edge": 90_000}}),
        ("gemma3", {}),
        ("gemma3", PAN_AND_SCAN),
        ("gemma3", PAN_AND_SCAN | {"pan_and_scan_max_num_crops": 9}),
        ("gemma4", {}),
        ("gemma4", {"max_soft_tokens": 280}),
    ],
)
def test_images_agree_at_any_size(models, family, mm_kwargs):
    model, images = models[family], [noise(*size) for size in [*SIZES, (4, 700)]]
    request = model.pipeline(user("See\n", *map(image, images), "\nthis"), **mm_kwargs)

    parts = ["See\n", *[{"type": "image"}] * len(images), "\nthis"]
    layout = {"input_data_format": "channels_first"}
    expected = check_tokens(model, request, parts, images=[images], **layout, **mm_kwargs)
    if family == "gemma3":
        [values] = idefics3_inputs(request.pictures)
        assert (len(values) > len(images)) == bool(mm_kwargs)
    elif family == "gemma4":
        budget = mm_kwargs.get("max_soft_tokens", 70)
        values, positions = gemma4_inputs(model.config, request.pictures, budget)
        assert torch.equal(positions, expected["image_position_ids"])
    else:
        values, grids = qwen_inputs(model.config, request.pictures)
        assert torch.equal(grids, expected["image_grid_thw"])
    assert (values - expected["pixel_values"]).abs().max() < LEVEL / 100


@pytest.mark.parametrize(
    ("family", "count", "size", "mm_kwargs"),
    [
        ("qwen3_vl", 3, (64, 64), {}),
        ("qwen3_vl", 53, (320, 240), {}),
        ("qwen3_vl", 53, (90, 160), {"fps": 1.4}),
        ("qwen3_vl", 40, (30, 20), {"num_frames": 6}),
        ("qwen3_vl", 25, (320, 240), {"cap_pixels_per_frame": True}),
        ("gemma4", 40, (90, 160), {}),
        ("gemma4", 700, (32, 18), {"num_frames": 9, "max_soft_tokens": 140}),  # over a minute
        ("gemma4", 53, (320, 240), {"fps": 0.7}),
        ("gemma4_unified", 40, (90, 160), {}),
    ],
)
def test_videos_agree(models, family, count, size, mm_kwargs):
    model, data = models[family], encode_video([photo(*size, seed) for seed in range(count)])
    request = model.pipeline(user("See", video(data), "it"), **mm_kwargs)

    frames = torch.tensor(np.stack([*VideoFile(data).frames(range(count))]))
    inputs = {"videos": [frames], "video_metadata": [{"total_num_frames": count, "fps": 10.0}]}
    reference = model.reference.video_processor
    with pytest.MonkeyPatch.context() as patch:  # its default would conflict with the other key
        if "fps" in mm_kwargs or "num_frames" in mm_kwargs:
            patch.setattr(reference, "fps", None)
            patch.setattr(reference, "num_frames", None)
        parts = ["See", {"type": "video"}, "it"]
        expected = check_tokens(model, request, parts, **inputs, **mm_kwargs)
    if family.startswith("gemma4"):
        budget = mm_kwargs.get("max_soft_tokens", 70)
        values, positions = gemma4_inputs(model.config, request.pictures, budget)
        assert torch.equal(positions, expected["video_position_ids"])
    else:
        values, grids = qwen_inputs(model.config, request.pictures)
        assert expected["video_grid_thw"].tolist() == [[len(grids), *grids[0, 1:].tolist()]]
    assert not any(picture.time for picture in request.pictures)
    # It resizes with torchvision, whose weights have fewer bits than Pillow's.
    levels = (values - expected["pixel_values_videos"]).abs().max() / LEVEL
    assert levels * (2 if "gemma4" in family else 1) < 2.01  # Gemma 4's are between 0 and 1


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_a_video_of_one_frame_is_served(models, family):
    request = models[family].pipeline(user(video(encode_video([photo(64, 48)]))))
    assert len(request.pictures) == 1


def test_qwens_published_bounds_yield_to_what_the_tower_takes(tmp_path):
    edit_json(tmp_path / "config.json", model_type="qwen3_5")
    processor = load_processor(ModelFiles.of(tmp_path), lambda _: True)
    settings, large = processor.settings({}), {"height": 3000, "width": 4000}
    assert processor.image_layout(SimpleNamespace(height=8, width=8), settings).num_tokens == 64
    [tokens] = processor.image_layout(SimpleNamespace(**large), settings).run_lengths
    assert 0.95 * MAX_PATCHES < 4 * tokens <= MAX_PATCHES
    [tokens] = processor.video_layout(
        SimpleNamespace(count=2, fps=1, **large), settings
    ).run_lengths
    assert 0.95 * MAX_PATCHES < 2 * 4 * tokens <= MAX_PATCHES


@pytest.mark.parametrize(
    ("family", "size", "mm_kwargs", "message"),
    [
        ("qwen3_vl", (402, 2), {}, "at most 200 times the other"),
        ("qwen3_vl", (9, 9), {"fps": 1, "num_frames": 4}, "fps or num_frames"),
        ("qwen3_vl", (9, 9), {"min_pixels": 9, "max_pixels": 8}, "above max_pixels"),
        ("qwen3_vl", (9, 7), {"min_pixels": 1 << 30}, "lower min_pixels"),
        ("gemma3", (9, 9), {"pan_and_scan_max_num_crops": 33}, "pan_and_scan_max_num_crops"),
        ("gemma3", (9, 9), {"max_pixels": 9}, "this model takes do_pan_and_scan"),
        ("gemma4", (9, 9), {"max_soft_tokens": 100}, "one of 70, 140, 280, 560, 1120"),
        ("gemma4", (700, 1), {"max_soft_tokens": 280}, "position_embedding_size is 768"),
    ],
)
def test_a_bad_request_is_told_why(models, family, size, mm_kwargs, message):
    with pytest.raises(RequestError, match=message):
        models[family].pipeline(user(image(noise(*size))), **mm_kwargs)


def test_gemma3_refuses_a_video(models):
    with pytest.raises(RequestError, match="takes only text and images"):
        models["gemma3"].pipeline(user(video(b"")))


def test_gemma4_without_a_tower_has_no_processor(tmp_path):
    edit_json(tmp_path / "config.json", model_type="gemma4", vision_config=None)
    assert load_processor(ModelFiles.of(tmp_path), lambda _: True) is None


@pytest.mark.parametrize(
    ("family", "file", "key", "value"),
    [
        ("qwen3_vl", "preprocessor_config.json", "patch_size", 14),
        ("qwen3_vl", "preprocessor_config.json", "do_resize", False),
        ("qwen3_vl", "video_preprocessor_config.json", "image_mean", [0.4] * 3),
        ("gemma3", "preprocessor_config.json", "size", {"height": 9, "width": 9}),
    ],
)
def test_saved_settings_that_the_tower_would_not_follow_are_refused(
    models, tmp_path, family, file, key, value
):
    shutil.copytree(models[family].folder, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / file, **{key: value})
    with pytest.raises(TandemError, match=f"{key} is "):
        InputPipeline(tmp_path)
