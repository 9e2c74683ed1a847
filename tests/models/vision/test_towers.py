"""The vision towers against transformers, and a picture's result against itself."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tandem.core.errors import TandemError
from tandem.core.files import read_json
from tandem.core.hub import fetch_weights, find_folder
from tandem.core.model_config import image_settings
from tandem.core.pictures import Picture, Size
from tandem.engine.runner.batch_invariance import check_tower
from tandem.models.layers.layer_loader import LayerLoader
from tandem.models.layers.linear import Linear
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.dummy_weights import DummyWeights
from tandem.models.loader.load_queue import LoadQueue
from tandem.models.quantization.rounding import Precision
from tandem.models.specs.stored_layout import StoredLayout
from tandem.models.vision import ernie, gemma3, gemma4, idefics3, qwen3_vl
from tandem.models.vision.patches import Normalization
from tandem.models.vision.registry import load_tower
from tandem.ops.backend import Backend
from tests.helpers import tiny_vision_models
from tests.helpers.tiny_vision_models import random_picture, tiny_vision_settings
from tests.ops.harness import Harness

ON_GPU = Backend.choose(None, None).device == "cuda"
LIBRARIES = [name for name in ("paddle", "torch") if find_spec(name)]
BACKENDS = [Backend("cpu", name) for name in LIBRARIES] + [Backend.choose(None, None)] * ON_GPU
BAIDU = {
    "model_type": "ernie4_5_moe_vl",
    "hidden_size": 2560,
    "rms_norm_eps": 1e-5,
    "spatial_conv_size": 2,
    "temporal_conv_size": 2,
    "vision_config": {"depth": 32, "embed_dim": 1280, "hidden_size": 3584, "mlp_ratio": 4},
}

QWEN3_VL, QWEN3_5 = (
    SimpleNamespace(describe=partial(qwen3_vl.describe, hidden=128, has_deepstack=has_deepstack))
    for has_deepstack in (True, False)
)
QWEN_VISION = {"out_hidden_size": 128}


class Case:
    def __init__(self, family, folder, pictures, expected, depth=2):
        self.spec = family.describe(read_json(folder / "config.json"), image_settings(folder))
        self.weights = Checkpoint(
            folder,
            self.spec.weight_shapes(),
            layout=gemma3.STORED if family is gemma3 else StoredLayout(),
        )
        self.pictures, self.expected, self.depth = pictures, expected.numpy(), depth

    def load(self, device, weights=None):
        """Towers ignore the precision."""
        loader = LayerLoader(
            device, weights or self.weights, LoadQueue(device), Precision.of("wint4", False)
        )
        patches = sum(p.size.frames * p.tokens for p in self.pictures)
        return loader, load_tower(loader, self.spec, patches * self.spec.patches_per_token)

    def error(self, got):
        gaps = np.linalg.norm(got - self.expected, axis=-1)
        return (gaps / np.linalg.norm(self.expected, axis=-1)).max()


def encode(device, tower, pictures):
    return Harness(device).get(tower(pictures))[: sum(picture.tokens for picture in pictures)]


@torch.no_grad()
def ernie_case(folder, rng):
    model = tiny_vision_models.save_random_ernie_vl(folder).model
    sizes = [(1, 3, 5), (2, 4, 2), (1, 1, 1), (1, 13, 8), (2, 1, 3)]
    pictures = [random_picture(rng, *size) for size in sizes]
    pixels, grids = tiny_vision_models.ernie_inputs(pictures)
    hidden = model.vision_tower(pixels, grids).last_hidden_state
    return Case(ernie, folder, pictures, model.resampler_model(hidden, grids))


@torch.no_grad()
def idefics3_case(folder, model, pictures):
    tiles = tiny_vision_models.idefics3_inputs(pictures)[0]
    expected = model.model.connector(model.model.vision_model(tiles).last_hidden_state)
    return Case(idefics3, folder, pictures, expected.flatten(0, 1))


@torch.no_grad()
def qwen_or_gemma_case(name, folder, rng):
    model = tiny_vision_models.save_random_vision_model(folder, tiny_vision_settings(name))
    config, encode = model.config, model.model.get_image_features
    pictures = tiny_vision_models.sample_pictures(config, rng)
    if name == "gemma3":
        output = encode(tiny_vision_models.idefics3_inputs(pictures)[0])
        return Case(gemma3, folder, pictures, output.pooler_output.flatten(0, 1))
    if name == "gemma4":
        output = encode(*tiny_vision_models.gemma4_inputs(config, pictures))
        return Case(gemma4, folder, pictures, torch.vstack([*output.pooler_output]))
    output = model.model.visual(*tiny_vision_models.qwen_inputs(config, pictures))
    features = torch.hstack([output.pooler_output, *getattr(output, "deepstack_features", ())])
    family = QWEN3_VL if name == "qwen3_vl" else QWEN3_5
    return Case(family, folder, pictures, features, config.vision_config.depth)


@pytest.fixture(
    scope="module", params=["ernie", "idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]
)
def case(request, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp(request.param), np.random.default_rng(0)
    if request.param == "ernie":
        return ernie_case(folder, rng)
    if request.param != "idefics3":
        return qwen_or_gemma_case(request.param, folder, rng)
    tiles = [random_picture(rng, 1, 4, 4, token_side=16) for _ in range(5)]
    return idefics3_case(folder, tiny_vision_models.save_random_idefics3(folder), tiles)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda b: f"{b.device}-{b.library}")
def test_a_tower_agrees_with_transformers(case, backend):
    device = backend.open(2)
    _, tower = case.load(device)
    assert not any(case.spec.unsupported_features(device.name).values())
    error = case.error(encode(device, tower, case.pictures))
    assert error < (2e-5 if device.name == "cpu" else 2e-2)
    assert tower.layers_run == case.depth


def test_a_pictures_bits_depend_on_neither_the_batch_nor_the_threads(case, backend):
    device = backend.open(1, deterministic=True)
    _, tower = case.load(device)
    alone = [encode(device, tower, [picture]) for picture in case.pictures]
    for threads, order in [(2, [0, 1, 2, 3, 4]), (3, [4, 3, 1]), (5, [2, 0, 3])]:
        backend.open(threads)
        together = encode(device, tower, [case.pictures[i] for i in order])
        assert np.array_equal(together, np.concatenate([alone[i] for i in order]))


def test_the_batch_invariance_check_covers_every_matmul(case, backend, monkeypatch):
    loader, tower = case.load(backend.open(2, deterministic=True))
    if ON_GPU:
        check_tower(loader)
    known = {id(linear): (dtype, max_rows) for linear, dtype, max_rows in loader.tower_linears}
    seen = set()

    def spy(linear, _, out, tokens):
        dtype, max_rows = known[id(linear)]
        assert str(out.dtype) == dtype and tokens <= max_rows
        seen.add(id(linear))

    monkeypatch.setattr(Linear, "__call__", spy)
    tower(case.pictures)
    assert seen == set(known)


def test_dummy_weights_give_embeddings_of_a_usual_size(case, backend):
    device = backend.open(2)
    _, tower = case.load(device, DummyWeights(case.spec.weight_shapes()))
    assert 0.3 < encode(device, tower, case.pictures[:1]).std() < 3


def test_pictures_that_would_reach_outside_the_buffers_are_refused(case, backend):
    _, tower = case.load(backend.open(2))
    first = case.pictures[0]
    short, tall = replace(first, pixels=first.pixels[:-1]), replace(first, rows=first.rows + 1)
    long = replace(first, size=first.size._replace(frames=3), pixels=3 * first.pixels)
    for pictures in ([], [*case.pictures, first], [short], [tall], [long]):
        with pytest.raises(ValueError):
            tower(pictures)


def test_a_real_smolvlm_tile_agrees_with_transformers():
    from transformers import Idefics3ForConditionalGeneration

    folder = find_folder(tiny_vision_models.SMOLVLM)
    fetch_weights(tiny_vision_models.SMOLVLM, folder)
    model = Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
    y, x = np.indices((512, 512))
    pixels = np.dstack([x // 2, (x * y) >> 10, 255 * (np.hypot(x - 200, y - 300) < 120)])
    tile = Picture.of(pixels.astype(np.uint8).tobytes(), Size(1, 512, 512), 8, 8)
    case, device = idefics3_case(folder, model, [tile]), Backend.choose("cpu", None).open(2)
    assert case.error(encode(device, case.load(device)[1], [tile])) < 2e-4


def test_baidus_config_describes_the_same_tower_as_transformers():
    from transformers import Ernie4_5_VLMoeConfig

    assert ernie.describe(BAIDU, {}) == ernie.describe(Ernie4_5_VLMoeConfig().to_dict(), {})
    other = BAIDU | {"hidden_size": 64, "vision_config": {"embed_dim": 128, "mlp_ratio": 2.5}}
    spec = ernie.describe(other, {})
    assert (spec.hidden, spec.encoder.width, spec.encoder.intermediate_size) == (64, 128, 320)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ({}, [1, 1, 1]),
        ({"image_mean": 0, "image_std": [1, 2, 4]}, [1, 0.5, 0.25]),
        ({"do_normalize": False, "rescale_factor": 2}, [510] * 3),
        ({"do_rescale": False, "image_mean": [255, 254, 253]}, [0, 2, 4]),
    ],
)
def test_the_image_settings_decide_how_white_is_normalized(images, expected):
    assert Normalization(0.5, 0.5).with_settings(images).palette()[:, 255] == pytest.approx(
        expected
    )


def test_a_bad_setting_is_named():
    with pytest.raises(TandemError, match=r"preprocessor_config\.json: image_std is invalid"):
        idefics3.describe({}, {"image_std": [1, 0, 1]})
    with pytest.raises(TandemError, match="vision_config: depth is invalid"):
        ernie.describe({"vision_config": {"depth": 0}}, {})


@pytest.mark.parametrize(
    ("family", "top", "vision", "device", "message"),
    [
        (ernie, {}, {"hidden_act": "relu"}, "cpu", "hidden_act 'relu'"),
        (ernie, {}, {"in_channels": 1}, "cpu", "1 colors"),
        (ernie, {}, {"num_heads": 64}, "cpu", "head size of 20"),
        (ernie, {}, {"num_heads": 10}, "cuda", "head size of 128"),
        (ernie, {}, {"intermediate_size": 100}, "cuda", "intermediate_size"),
        (ernie, {}, {"rope_parameters": {"rope_type": "yarn"}}, "cpu", "rope_type 'yarn'"),
        (ernie, {"temporal_conv_size": 4}, {}, "cpu", "temporal merge size of 4"),
        (ernie, {"use_temporal_conv": False}, {}, "cpu", "temporal merge size of 1"),
        (ernie, {"spatial_conv_size": 4}, {}, "cpu", "spatial_conv_size"),
        (idefics3, {"scale_factor": 2}, {}, "cpu", "scale_factor 2 for 7"),
        (idefics3, {"scale_factor": 1}, {"patch_size": 1}, "cpu", "50176 patches"),
        (QWEN3_VL, {}, QWEN_VISION | {"depth": 24}, "cpu", "indexes [8, 16, 24]"),
        (QWEN3_VL, {}, QWEN_VISION | {"deepstack_visual_indexes": [2, 1]}, "cpu", "indexes [2, 1]"),
        (QWEN3_5, {}, QWEN_VISION | {"temporal_patch_size": 1}, "cpu", "temporal_patch_size of 1"),
        (gemma3, {"mm_tokens_per_image": 50}, {}, "cpu", "mm_tokens_per_image 50"),
        (gemma3, {"mm_tokens_per_image": 49}, {"model_type": "clip"}, "cpu", "type 'clip'"),
        (gemma4, {}, {"pooling_kernel_size": 6}, "cpu", "pooling_kernel_size of 6"),
        (gemma4, {}, {"head_dim": 96, "hidden_size": 1152}, "cuda", "head size of 96"),
    ],
)
def test_what_the_kernels_cannot_run_is_reported_as_unsupported(
    family, top, vision, device, message
):
    unsupported = family.describe(top | {"vision_config": vision}, {}).unsupported_features(device)
    [found] = [text for text, is_found in unsupported.items() if is_found]
    assert message in found


@pytest.mark.parametrize(
    ("family", "vision", "message"),
    [
        (QWEN3_VL, {"out_hidden_size": 64}, "out_hidden_size is 64"),
        (QWEN3_5, QWEN_VISION | {"deepstack_visual_indexes": [1]}, "deepstack_visual_indexes"),
        (gemma4, {"attention_bias": True}, "attention_bias"),
        (gemma4, {"hidden_activation": "silu"}, "hidden_activation 'silu'"),
        (gemma4, {"rope_parameters": {"rope_type": "yarn"}}, "rope_type 'yarn'"),
        (gemma4, {"num_key_value_heads": 4}, "num_key_value_heads 4"),
        (gemma4, {"head_dim": 72}, "head_dim 72"),
    ],
)
def test_a_key_that_would_change_the_arithmetic_is_refused_by_name(family, vision, message):
    with pytest.raises(TandemError, match=message):
        family.describe({"vision_config": vision}, {})
