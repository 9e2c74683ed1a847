"""Tokens and pixels, against transformers' processors."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from tandem.core.hub import find_folder
from tandem.core.model_files import ModelFiles
from tandem.media.processors.budgets import Bounds
from tandem.media.processors.ernie4_5_vl import ErnieVLProcessor, sample_frame_indices
from tandem.media.processors.ernie4_5_vl_settings import ErnieSettings
from tests.media.conftest import IMAGE, InputPipeline
from tests.media.sample_media import image, photo, pixels, user

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SIZES = [(1, 1), (64, 64), (63, 65), (129, 40), (37, 411), (500, 499), (700, 4), (42, 70)]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def picture_positions(request):
    return [
        position for picture in request.pictures for position in range(picture.start, picture.end)
    ]


def as_patches(pictures):
    """ERNIE's order: token by token, and a token's four patches, each channel by channel."""
    rows = []
    for picture in pictures:
        grid = pixels(picture).reshape(-1, picture.rows, 2, 14, picture.columns, 2, 14, 3)
        rows.append(grid.transpose(0, 1, 4, 2, 5, 7, 3, 6).reshape(-1, 3, 196))
    return np.concatenate(rows)


def denormalize(values, processor):
    """Undoes the normalising of [..., RGB, pixels]."""
    mean, std = (np.array(x)[:, None] for x in (processor.image_mean, processor.image_std))
    return np.rint((np.asarray(values) * std + mean) * 255)


def check_idefics3(pipeline, reference, images, **mm_kwargs):
    def chat(part):
        answer = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
        return [
            user(part(images[0]), "What", " is it?"),
            answer,
            user("Or", *map(part, images[1:])),
        ]

    request = pipeline(*chat(image), **mm_kwargs)
    messages, template = chat(lambda _: {"type": "image"}), reference.tokenizer.chat_template
    text = reference.apply_chat_template(messages, template, add_generation_prompt=True)
    expected = reference(images=[images], text=text, return_tensors="np", **mm_kwargs)
    [ids], [tiles] = expected["input_ids"], expected["pixel_values"]
    assert request.tokens == tuple(ids)
    assert picture_positions(request) == list(np.flatnonzero(ids == reference.image_token_id))
    assert len(request.pictures) == len(tiles)
    for picture, tile in zip(request.pictures, tiles, strict=True):
        levels = denormalize(tile.reshape(3, -1), reference.image_processor)
        assert np.array_equal(pixels(picture).reshape(-1, 3).T, levels)


def idefics3_reference(folder, tokens):
    from transformers import Idefics3ImageProcessorPil, Idefics3Processor, TokenizersBackend

    parts = (Idefics3ImageProcessorPil, TokenizersBackend)
    return Idefics3Processor(*(part.from_pretrained(folder) for part in parts), tokens)


def test_smolvlm_gets_the_tokens_and_pixels_of_transformers():
    folder = find_folder(SMOLVLM)
    pipeline, reference = InputPipeline(folder, vocab=49280), idefics3_reference(folder, 64)
    check_idefics3(pipeline, reference, [noise(300, 70)])


@pytest.mark.parametrize(
    "mm_kwargs",
    [{}, {"do_image_splitting": False}, *({"size": {"longest_edge": n}} for n in (50, 201))],
)
def test_idefics3_agrees_at_any_size(idefics3, idefics3_folder, mm_kwargs):
    images = [noise(*size) for size in [*SIZES, (1, 5000)]]
    images[1].putalpha(photo(*SIZES[1]).convert("L"))
    check_idefics3(idefics3, idefics3_reference(idefics3_folder, 16), images, **mm_kwargs)


@pytest.mark.parametrize("folder_fixture", ["ernie_folder", "baidu_folder"])
@pytest.mark.parametrize("area", [None, (784, 784), (20_000, 90_000)])
def test_ernie_images_agree_at_any_size(request, ernie_folder, folder_fixture, area):
    from transformers import Ernie4_5_VLMoeImageProcessorPil, TokenizersBackend

    reference = Ernie4_5_VLMoeImageProcessorPil.from_pretrained(ernie_folder)
    tokenizer = TokenizersBackend.from_pretrained(ernie_folder)
    images = [noise(*size) for size in SIZES]
    mm_kwargs = {"size": {"shortest_edge": area[0], "longest_edge": area[1]}} if area else {}
    result = InputPipeline(request.getfixturevalue(folder_fixture))(
        user("See", *map(image, images)), **mm_kwargs
    )

    expected = reference(images, **mm_kwargs)
    grids = [(1, 2 * picture.rows, 2 * picture.columns) for picture in result.pictures]
    assert np.array_equal(grids, expected["image_grid_thw"])
    levels = denormalize(expected["pixel_values"].reshape(-1, 3, 196), reference)
    assert np.array_equal(as_patches(result.pictures), levels)
    chat = [user("See", *[{"type": "image"}] * len(images))]
    short = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    counts = iter(expected["image_grid_thw"].prod(1) // 4)
    ids = np.repeat(short, [next(counts) if token == IMAGE else 1 for token in short])
    assert result.tokens == tuple(ids)
    assert picture_positions(result) == list(np.flatnonzero(ids == IMAGE))


def test_frames_are_those_that_torch_picks():
    """transformers' own code, which needs torchvision, ends in this call."""
    unused = Bounds(1, 1)
    for total in (*range(1, 400), 1799, 9000, 107_892):
        for fps in (None, 2.0):
            count = min(max(total / 29.97 * fps if fps else total, 16), 180, total)
            expected = torch.arange(0, total, total / count).int().tolist()
            frames = sample_frame_indices(
                total, 29.97, ErnieSettings(unused, unused, Bounds(16, 180), fps, None)
            )
            assert frames == [frame for frame in expected if frame < total]


@dataclass
class FakeVideo:
    """A VideoSource that needs no PyAV."""

    images: list
    fps: float

    def __post_init__(self):
        self.count, (self.width, self.height) = len(self.images), self.images[0].size

    def frames(self, indices):
        return (self.images[index].copy() for index in indices)


@pytest.mark.parametrize(
    ("count", "fps", "size", "mm_kwargs"),
    [
        (1, 24.0, (112, 112), {}),
        (7, 2**-10, (112, 84), {}),  # its times have hours
        (53, 29.97, (320, 240), {}),
        (53, 10.0, (90, 160), {"fps": 1.3}),
        (40, 25.0, (30, 20), {"num_frames": 6}),
        (40, 25.0, (200, 150), {"fps": 0.1, "min_frames": 3}),
    ],
)
def test_ernie_videos_agree(ernie_folder, tmp_path, count, fps, size, mm_kwargs):
    pytest.importorskip("torchvision")
    from transformers import Ernie4_5_VLMoeVideoProcessor

    folder = shutil.copytree(ernie_folder, tmp_path / "model")
    font = Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf"
    font = shutil.copy(font, folder / "Roboto-Regular.ttf")
    reference = Ernie4_5_VLMoeVideoProcessor.from_pretrained(folder, font=str(font))
    images = [photo(*size, seed) for seed in range(count)]
    metadata = [{"total_num_frames": count, "fps": fps}]
    expected = reference([torch.tensor(np.stack(images))], video_metadata=metadata, **mm_kwargs)

    processor = ErnieVLProcessor(ModelFiles.of(folder), lambda token: True)
    layout = processor.video_layout(FakeVideo(images, fps), processor.settings(mm_kwargs))
    pictures = list(layout.decode())
    grid = [2 * len(pictures), 2 * pictures[0].rows, 2 * pictures[0].columns]
    assert expected["video_grid_thw"].tolist() == [grid]
    assert layout.run_lengths == (np.prod(grid) // 8,)
    levels = denormalize(expected["pixel_values_videos"].reshape(-1, 3, 196), reference)
    # It resizes with torchvision, whose weights have fewer bits than Pillow's.
    assert np.abs(as_patches(pictures) - levels).max() <= 2
