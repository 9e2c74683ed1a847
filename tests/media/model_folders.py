"""Tokenizers, templates and processor settings for small vision-language models."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.tiny_models import edit_json

THINK, END_THINK = 3, 4

# The layout of ERNIE's prompts, with tools. It thinks unless it is told not to.
ERNIE_TEMPLATE = """\
{% set seen = namespace(image=0, video=0) %}
<|begin_of_sentence|>{% for tool in tools or () %}
<tool_call>{"name": "{{ tool.function.name }}", "arguments": {}}
{% endfor %}
{% for message in messages %}
{{ "\\n" * (not loop.first) + message.role | capitalize }}: \
{% if message.content is string %}{{ message.content }}{% else %}
{% for part in message.content %}
{% if part.type == "text" %}{{ part.text }}
{%- elif message.role == "assistant" %}
{% elif part.type in ("image", "image_url") %}{% set seen.image = seen.image + 1 %}
Picture {{ seen.image }}:<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>
{%- else %}{% set seen.video = seen.video + 1 %}
Video {{ seen.video }}:<|VIDEO_START|><|VIDEO_PLACEHOLDER|><|VIDEO_END|>
{%- endif %}
{% endfor %}
{% endif %}
{% if message.role == "assistant" %}<|end_of_sentence|>{% endif %}
{% endfor %}
{% if add_generation_prompt %}
{{ "\\nAssistant: <think>" + "\\n\\n</think>\\n\\n" * (enable_thinking is false) }}
{%- endif %}"""

# Like SmolVLM's first template, it shows only content that is a list.
IDEFICS3_TEMPLATE = """\
<|im_start|>{% for message in messages %}{{ message.role | capitalize }}: \
{% for part in message.content %}{{ "<image>" if part.type == "image" else part.text }}{% endfor %}
<end_of_utterance>
{% endfor %}{{ "Assistant:" * add_generation_prompt }}"""

# Shows an image as IMAGE and a video as VIDEO, for which each family has its own words.
PLAIN_TEMPLATE = """\
<bos>{% for message in messages %}{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{{ "IMAGE" if part.type == "image" else "VIDEO" if part.type == "video" else part.text }}
{%- endfor %}{% endif %}<eos>{% endfor %}{{ "model\\n" * add_generation_prompt }}"""


def add_processor(folder):
    """Completes a folder whose config.json has the image token ids and a vocabulary of 300.

    An Idefics3 image becomes up to 2 by 2 tiles and the whole. An ERNIE image gets 4 to 64 tokens,
    and a video 2 to 8 frames, with 4 to 16 tokens a pair. A Qwen image likewise gets 4 to 64, and a
    video as many in all.
    """
    config = json.loads((folder / "config.json").read_text())
    families = {"idefics3": _add_idefics3, "ernie": _add_ernie, "qwen": _add_qwen}
    families |= {"gemma3": _add_gemma3, "gemma4": _add_gemma4}
    [add] = [add for name, add in families.items() if config["model_type"].startswith(name)]
    add(folder, config)
    return folder


def _add_idefics3(folder, config):
    tags = ["<|im_start|>", "<pad>", "<end_of_utterance>", "<fake_token_around_image>"]
    tags += ["<global-img>", *(f"<row_{row}_col_{col}>" for row in (1, 2) for col in (1, 2))]
    _add_tokenizer(folder, tags, {"<image>": config["image_token_id"]}, IDEFICS3_TEMPLATE)
    tile, patch = (config["vision_config"][key] for key in ("image_size", "patch_size"))
    edit_json(
        folder / "preprocessor_config.json",
        image_processor_type="Idefics3ImageProcessor",
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        size={"longest_edge": 2 * tile},
        max_image_size={"longest_edge": tile},
    )
    tokens = (tile // patch // config["scale_factor"]) ** 2
    edit_json(folder / "processor_config.json", image_seq_len=tokens)


def _add_ernie(folder, config):
    """Baidu's folders have one token for both kinds, and no settings for video."""
    tags = ["<|begin_of_sentence|>", "<pad>", "<|end_of_sentence|>", "<think>", "</think>"]
    tags += ["<tool_call>", "</tool_call>"]
    edges = [f"{kind}_{end}" for kind in ("image", "video") for end in ("start", "end")]
    placed = {f"<|{edge.upper()}|>": config[f"{edge}_token_id"] for edge in edges}
    if "im_patch_id" in config:
        placed["<|IMAGE_PLACEHOLDER|>"] = config["im_patch_id"]
        template = ERNIE_TEMPLATE.replace("IMAGE_PLACEHOLDER", "image@placeholder")
        template = template.replace("VIDEO_PLACEHOLDER", "video@placeholder")
        _add_tokenizer(folder, tags, placed, template)
        image = {"size": {"height": 224, "width": 224}, "resample": 3}
        edit_json(folder / "preprocessor_config.json", min_pixels=3136, max_pixels=50176, **image)
        return
    placed["<|IMAGE_PLACEHOLDER|>"] = config["image_token_id"]
    placed["<|VIDEO_PLACEHOLDER|>"] = config["video_token_id"]
    _add_tokenizer(folder, tags, placed, ERNIE_TEMPLATE)
    names = {f"{t.strip('<|>').lower().removesuffix('_placeholder')}_token": t for t in placed}
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=names)
    edit_json(
        folder / "processor_config.json",
        image_processor={"size": _area(4, 64)},
        video_processor={"size": _area(4, 16), "min_frames": 2, "max_frames": 8},
    )


def _add_qwen(folder, config):
    placed = {"<|image_pad|>": config["image_token_id"], "<|video_pad|>": config["video_token_id"]}
    edges = ["<|vision_start|>", "<|vision_end|>"]
    _add_plain_chat(folder, edges, placed, *(pad.join(edges) for pad in placed))
    shared = {"patch_size": 16, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    edit_json(folder / "preprocessor_config.json", size=_area(4, 64, 32), **shared)
    edit_json(folder / "video_preprocessor_config.json", size=_area(8, 128, 32), **shared)


def _add_gemma3(folder, config):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    placed = {"<image_soft_token>": config["image_token_index"]}
    _add_plain_chat(folder, names.values(), placed, "<start_of_image>", "")
    names["image_token"] = "<image_soft_token>"
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=names)
    side = config["vision_config"]["image_size"]
    edit_json(folder / "preprocessor_config.json", size={"height": side, "width": side})


def _add_gemma4(folder, config):
    names = {"boi_token": "<|image>", "eoi_token": "<image|>", "audio_token": "<|audio|>"}
    names |= {"boa_token": "<|audio>", "eoa_token": "<audio|>"}
    placed = {"<|image|>": config["image_token_id"], "<|video|>": config["video_token_id"]}
    _add_plain_chat(folder, names.values(), placed, *placed)
    names["image_token"] = "<|image|>"
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=names)
    shared = {"patch_size": config["vision_config"]["patch_size"], "max_soft_tokens": 70}
    edit_json(folder / "processor_config.json", image_processor=shared, video_processor=shared)


def _add_plain_chat(folder, tags, placed, image, video):
    template = PLAIN_TEMPLATE.replace("IMAGE", image).replace("VIDEO", video)
    _add_tokenizer(folder, ["<bos>", "<pad>", "<eos>", *tags], placed, template)
    edit_json(folder / "tokenizer_config.json", pad_token="<pad>")


def reference_processor(folder):
    """transformers' processor for a Qwen's or a Gemma's folder. It resizes images with Pillow."""
    import transformers as hf

    config = json.loads((folder / "config.json").read_text())
    parts = {"tokenizer": hf.TokenizersBackend.from_pretrained(folder)}
    parts["chat_template"] = parts["tokenizer"].chat_template
    if config["model_type"] == "gemma3":
        images = hf.Gemma3ImageProcessorPil.from_pretrained(folder)
        return hf.Gemma3Processor(images, image_seq_length=config["mm_tokens_per_image"], **parts)
    if config["model_type"] == "gemma4":
        images = hf.Gemma4ImageProcessorPil.from_pretrained(folder)
        parts["video_processor"] = hf.Gemma4VideoProcessor.from_pretrained(folder)
        return hf.Gemma4Processor(hf.Gemma4AudioFeatureExtractor(), images, **parts)
    if config["model_type"] == "gemma4_unified":  # which resizes only with torchvision
        images = hf.Gemma4UnifiedImageProcessor.from_pretrained(folder)
        parts["video_processor"] = hf.Gemma4UnifiedVideoProcessor.from_pretrained(folder)
        return hf.Gemma4UnifiedProcessor(hf.Gemma4UnifiedAudioFeatureExtractor(), images, **parts)
    parts["video_processor"] = hf.Qwen3VLVideoProcessor.from_pretrained(folder)
    return hf.Qwen3VLProcessor(hf.Qwen2VLImageProcessorPil.from_pretrained(folder), **parts)


def _area(min_tokens, max_tokens, side=28):
    return {"shortest_edge": min_tokens * side**2, "longest_edge": max_tokens * side**2}


def _add_tokenizer(folder, tags, placed, template):
    """`tags` get the first ids, of which 2 ends a turn, and `placed` the ones that it names."""
    merges = [("Ċ", "Ċ"), ("t", "h"), ("i", "n")]
    pieces = [*tags, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    assert len(pieces) <= min(placed.values())
    by_id = {i: tag for tag, i in placed.items()}
    pieces += [by_id.get(i, f"<unused{i}>") for i in range(len(pieces), max(by_id) + 1)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(tag, special="think" not in tag) for tag in (*tags, *placed)])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token=tags[2], chat_template=template)
