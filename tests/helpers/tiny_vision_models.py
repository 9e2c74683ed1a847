"""Small random vision-language models, made by transformers, and their inputs.

Each builder returns the model in float32, with weights that bfloat16 holds exactly. They are far
from their usual initialization, so that a wrong norm, bias, order or rotation shows.
"""

from dataclasses import replace

import numpy as np

from tandem import SamplingParams
from tandem.core.pictures import Picture, Size
from tandem.core.request import RequestLimits
from tests.helpers.tiny_models import EOS, VOCAB

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE, VIDEO, IMAGE_START, IMAGE_END, VIDEO_START, VIDEO_END = range(VOCAB - 6, VOCAB)
_TEXT = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def save_random_ernie_vl(folder, text=(), vision=()):
    """A token is 28 x 28 pixels."""
    from transformers import Ernie4_5_VLMoeConfig, Ernie4_5_VLMoeForConditionalGeneration

    experts = {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": [72, 40]}
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [11, 11, 10]}
    tower = {"depth": 2, "hidden_size": 160, "num_heads": 2, "intermediate_size": 200}
    config = Ernie4_5_VLMoeConfig(
        text_config=_TEXT | experts | {"rope_parameters": rope} | dict(text),
        vision_config=tower | dict(vision),
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        image_start_token_id=IMAGE_START,
        image_end_token_id=IMAGE_END,
        video_start_token_id=VIDEO_START,
        video_end_token_id=VIDEO_END,
    )
    return _save_random(Ernie4_5_VLMoeForConditionalGeneration(config), folder)


def save_random_idefics3(folder, text=(), vision=(), scale_factor=2):
    """A tile is 64 x 64 pixels, and 4 x 4 tokens."""
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    tower = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 200}
    tower |= {"num_hidden_layers": 2, "image_size": 64, "patch_size": 8}
    config = Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"} | dict(text),
        vision_config=tower | dict(vision),
        image_token_id=IMAGE,
        pad_token_id=None,
        scale_factor=scale_factor,
    )
    return _save_random(Idefics3ForConditionalGeneration(config), folder)


def _save_random(model, folder):
    import torch

    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "correction_bias" in name:  # about the size of the scores
            weight.data.normal_(0, 0.1)
        elif weight.ndim == 1:
            weight.data.normal_(0 if "bias" in name else 1, 0.3)
        else:
            inputs = weight[0].numel() if weight.ndim == 4 else weight.shape[-1]
            weight.data.normal_(0, 1.2 * inputs**-0.5)
        weight.data = weight.data.bfloat16().float()
    for table in (model.get_input_embeddings(), model.lm_head):  # so that no answer has these
        table.weight.data[[IMAGE, VIDEO]] = 0
    model.save_pretrained(folder)
    return model.eval()


def random_picture(rng, frames, rows, columns, token_side=28):
    """A picture of `rows` x `columns` tokens."""
    size = Size(frames, rows * token_side, columns * token_side)
    return Picture.of(rng.integers(0, 256, (*size, 3), np.uint8).tobytes(), size, rows, columns)


def random_video(rng, pairs, rows, columns):
    return [replace(random_picture(rng, 2, rows, columns), time=t) for t in range(pairs)]


def random_tile(rng):
    return random_picture(rng, 1, 4, 4, token_side=16)


def build_request(parts, **params):
    """A part is a token, a picture, or a video, which is a list of pictures."""
    tokens, pictures = [], []
    for part in parts:
        if isinstance(part, int):
            tokens.append(part)
            continue
        is_video = isinstance(part, list)
        tokens.append(VIDEO_START if is_video else IMAGE_START)
        for picture in part if is_video else [part]:
            pictures.append(replace(picture, start=len(tokens)))
            tokens += [VIDEO if is_video else IMAGE] * picture.tokens
        tokens.append(VIDEO_END if is_video else IMAGE_END)
    limits = RequestLimits(VOCAB, frozenset([EOS]), 512, 512)
    return replace(limits.make_request(tokens, SamplingParams(**params)), pictures=tuple(pictures))


def model_inputs(model, request, tokens):
    """All that transformers needs besides the tokens, which begin with the request's."""
    import torch

    if model.config.model_type == "idefics3":
        return {"pixel_values": idefics3_inputs(request.pictures)} if request.pictures else {}
    inputs, prompt = {}, request.tokens
    if images := [p for p in request.pictures if prompt[p.start] == IMAGE]:
        inputs["pixel_values"], inputs["image_grid_thw"] = ernie_inputs(images)
    if pairs := [p for p in request.pictures if prompt[p.start] == VIDEO]:
        inputs["pixel_values_videos"], grids = ernie_inputs(pairs)
        videos = np.split(grids.numpy(), [i for i, p in enumerate(pairs) if i and not p.time])
        inputs["video_grid_thw"] = torch.tensor([(2 * len(v), *v[0, 1:]) for v in videos])
    placed = {IMAGE: 1, VIDEO: 2}
    routed = placed | {IMAGE_START: 1, IMAGE_END: 1, VIDEO_START: 2, VIDEO_END: 2}
    for name, kinds in (("mm_token_type_ids", placed), ("moe_mm_token_type_ids", routed)):
        prompt_types = [kinds.get(token, 0) for token in prompt]
        inputs[name] = torch.tensor([prompt_types + [0] * (len(tokens) - len(prompt))])
    return inputs


def frames_of(picture):
    """[frames, RGB, height, width] uint8"""
    return np.frombuffer(picture.pixels, np.uint8).reshape(*picture.size, 3).transpose(0, 3, 1, 2)


def ernie_inputs(pictures):
    """pixel_values and grid_thw, by transformers' own processor."""
    import torch
    from transformers.models.ernie4_5_vl_moe import image_processing_pil_ernie4_5_vl_moe as pil

    frames = [frame for picture in pictures for frame in frames_of(picture)]
    processed = pil.Ernie4_5_VLMoeImageProcessorPil()(frames, do_resize=False, return_tensors="pt")
    grids = [(p.size.frames, 2 * p.rows, 2 * p.columns) for p in pictures]
    return processed["pixel_values"].float(), torch.tensor(grids)


def idefics3_inputs(pictures):
    """pixel_values, as one prompt's tiles."""
    import torch

    tiles = np.concatenate([frames_of(picture) for picture in pictures])
    return torch.tensor(tiles[None] / 127.5 - 1).float()
