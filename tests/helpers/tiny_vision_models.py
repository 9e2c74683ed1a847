"""Small random vision-language models, made by transformers, and their inputs.

Each builder returns the model in float32, with weights that bfloat16 holds exactly. They are far
from their usual initialization, so that a wrong norm, bias, order or rotation shows.
"""

import copy
import math
from dataclasses import replace

import numpy as np

from tandem import SamplingParams
from tandem.core.pictures import Picture, Size
from tandem.core.request import RequestLimits
from tests.helpers.tiny_models import EOS, VOCAB, randomize, tiny_settings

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
_MROPE = {"rope_type": "default", "rope_theta": 5000.0, "mrope_section": [12, 10, 10]}
_QWEN3_VL_TEXT = {"num_hidden_layers": 3, "rope_parameters": _MROPE | {"mrope_interleaved": True}}
_QWEN = {"hidden_size": 1152, "num_heads": 16}
_GEMMA = {"hidden_size": 1152, "num_attention_heads": 16}
# For each family: the tiny decoder that it is made from, changes to that, and its tower.
_FAMILIES = {
    "qwen3_vl": ("qwen3", _QWEN3_VL_TEXT, _QWEN | {"deepstack_visual_indexes": [8, 16]}),
    "qwen3_vl_moe": (
        "qwen3_moe",
        _QWEN3_VL_TEXT,
        _QWEN | {"deepstack_visual_indexes": [8, 16, 24]},
    ),
    "qwen3_5": ("qwen3_5_text", {}, _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", {}, _QWEN),
    "gemma3": ("gemma3_text", {}, _GEMMA | {"patch_size": 6, "vision_use_head": False}),
    "gemma4": (
        "gemma4_text",
        {"use_bidirectional_attention": "vision"},
        _GEMMA | {"head_dim": 72, "patch_size": 6, "standardize": True},
    ),
    "gemma4_unified": ("gemma4_unified_text", {}, {"patch_size": 4, "mm_posemb_size": 300}),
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


def shrink_vision_config(settings):
    """A Qwen's or a Gemma's config with a small tower, of the same head size and switches, for its
    text_config. A picture of Gemma 3 then has 7 x 7 tokens."""
    settings, family = copy.deepcopy(settings), settings["model_type"]
    vision = settings["vision_config"]
    if family == "gemma4_unified":
        vision |= {"mm_embed_dim": 96, "output_proj_dims": 96}
        return settings | {"image_token_id": IMAGE, "video_token_id": VIDEO}
    heads = "num_heads" if family.startswith("qwen") else "num_attention_heads"
    vision |= {"hidden_size": 2 * vision["hidden_size"] // vision[heads], heads: 2}
    vision["intermediate_size"] = 200
    if family == "gemma3":
        vision |= {"num_hidden_layers": 2, "image_size": 14 * vision["patch_size"]}
        return settings | {"image_token_index": IMAGE, "mm_tokens_per_image": 49}
    if family == "gemma4":
        vision |= {"num_hidden_layers": 2, "num_key_value_heads": 2, "position_embedding_size": 768}
    else:
        count = len(vision.get("deepstack_visual_indexes", ()))
        vision |= {"depth": max(count + 1, 2), "num_position_embeddings": 36}
        vision["deepstack_visual_indexes"] = [0, *range(2, count + 1)][:count]
        vision["out_hidden_size"] = settings["text_config"]["hidden_size"]
    return settings | {"image_token_id": IMAGE, "video_token_id": VIDEO}


def tiny_vision_settings(family, text=(), vision=(), **top):
    """The config of a small Qwen3-VL, Qwen3.5, Gemma 3 or Gemma 4, whose tower has heads of 72."""
    text_family, text_changes, tower = _FAMILIES[family]
    text_config = tiny_settings(text_family, **text_changes | dict(text))
    settings = {"model_type": family, "text_config": text_config, "vision_config": tower}
    settings = shrink_vision_config(settings) | top
    settings["vision_config"] |= dict(vision)
    return settings


def save_random_vision_model(folder, settings):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**copy.deepcopy(settings)))
    randomize(model := model.float())
    for weight in model.parameters():
        if weight.ndim > 3:  # a patch's convolution
            weight.data = (
                torch.randn(weight.shape).mul(weight[0].numel() ** -0.5).bfloat16().float()
            )
    return _save(model, folder)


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
    return _save(model, folder)


def _save(model, folder):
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


def sample_pictures(config, rng):
    """Five pictures for one of the families above. For Qwen, two are pairs of frames."""
    vision = config.vision_config
    if config.model_type == "gemma3":
        side = math.isqrt(config.mm_tokens_per_image)
        return [random_picture(rng, 1, side, side, vision.image_size // side) for _ in range(5)]
    is_qwen = config.model_type.startswith("qwen")
    merge = vision.spatial_merge_size if is_qwen else vision.pooling_kernel_size
    sizes = [(1, 3, 5), (1 + is_qwen, 4, 2), (1, 1, 1), (1, 9, 5), (1 + is_qwen, 1, 3)]
    return [random_picture(rng, *size, merge * vision.patch_size) for size in sizes]


def sample_requests(model, **params):
    """Prompts of at most 190 tokens, with pictures that are longer than a tiny model's window."""
    pictures = sample_pictures(model.config, np.random.default_rng(0))
    wide, tall, dot, large, thin = ([p] if p.size.frames > 1 else p for p in pictures)
    prompts = [[5, 6, 7], [wide], [*range(3, 33), large, 8, tall, 9, 10], [4, thin, tall, dot, 11]]
    return [build_request(parts, **params) for parts in prompts]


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
    if not model.config.model_type.startswith("ernie"):
        return _qwen_or_gemma_inputs(model.config, request, len(tokens)) if request.pictures else {}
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


def _qwen_or_gemma_inputs(config, request, length):
    import torch

    kinds = [{IMAGE: 1, VIDEO: 2}.get(token, 0) for token in request.tokens]
    types, pictures = torch.tensor([kinds + [0] * (length - len(kinds))]), request.pictures
    if config.model_type == "gemma3":
        return {"pixel_values": idefics3_inputs(pictures)[0], "token_type_ids": types}
    inputs = {"mm_token_type_ids": types}
    if config.model_type.startswith("gemma4"):
        inputs["pixel_values"], inputs["image_position_ids"] = gemma4_inputs(config, pictures)
        return with_gemma4_masks(config, inputs)
    if images := [p for p in pictures if p.size.frames == 1]:
        inputs["pixel_values"], inputs["image_grid_thw"] = qwen_inputs(config, images)
    if pairs := [p for p in pictures if p.size.frames == 2]:
        inputs["pixel_values_videos"], inputs["video_grid_thw"] = qwen_inputs(config, pairs)
    return inputs


def with_gemma4_masks(config, inputs):
    """A unified model's `forward` would let pictures see ahead in its full layers too. These are
    the masks that its class makes for `generate`, which are Gemma 4's and vLLM's."""
    import torch
    from transformers import Gemma4UnifiedForConditionalGeneration as Unified

    if config.model_type != "gemma4_unified":
        return inputs
    embeddings = torch.zeros(*(types := inputs["mm_token_type_ids"]).shape, 1)
    masks = Unified.create_masks_for_generate(config, embeddings, None, None, None, types)
    return inputs | {"attention_mask": masks}


def qwen_inputs(config, pictures):
    """pixel_values and grid_thw. tests/media holds this order against transformers' processors."""
    import torch

    side, merge = config.vision_config.patch_size, config.vision_config.spatial_merge_size
    patches = []
    for p in pictures:
        pair = frames_of(p).repeat(2 // p.size.frames, axis=0)
        grid = pair.reshape(2, 3, p.rows, merge, side, p.columns, merge, side)
        patches.append(grid.transpose(2, 5, 3, 6, 1, 0, 4, 7).reshape(-1, 6 * side**2))
    grids = [(1, merge * p.rows, merge * p.columns) for p in pictures]
    return torch.tensor(np.concatenate(patches) / 127.5 - 1).float(), torch.tensor(grids)


def gemma4_inputs(config, pictures, tokens=None):
    """pixel_values and image_position_ids, padded to so many tokens. Likewise checked."""
    import torch

    side, merge = config.vision_config.patch_size, config.vision_config.pooling_kernel_size
    if config.model_type == "gemma4_unified":  # its patches are whole tokens
        side, merge = side * merge, 1
    shape = (len(pictures), (tokens or max(p.tokens for p in pictures) + 1) * merge**2)
    values, positions = np.zeros((*shape, 3 * side**2)), np.full((*shape, 2), -1)
    for i, p in enumerate(pictures):
        rows, columns = p.rows * merge, p.columns * merge
        grid = frames_of(p).reshape(3, rows, side, columns, side).transpose(1, 3, 2, 4, 0)
        values[i, : rows * columns] = grid.reshape(rows * columns, -1) / 255
        positions[i, : rows * columns] = np.indices((rows, columns))[::-1].reshape(2, -1).T
    return torch.tensor(values).float(), torch.tensor(positions)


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
