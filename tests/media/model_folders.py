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


def add_processor(folder):
    """Completes a folder whose config.json has the image token ids and a vocabulary of 300.

    An Idefics3 image becomes up to 2 by 2 tiles and the whole. An ERNIE image gets 4 to 64 tokens,
    and a video 2 to 8 frames, with 4 to 16 tokens a pair.
    """
    config = json.loads((folder / "config.json").read_text())
    (_add_idefics3 if config["model_type"] == "idefics3" else _add_ernie)(folder, config)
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


def _area(min_tokens, max_tokens):
    return {"shortest_edge": min_tokens * 28 * 28, "longest_edge": max_tokens * 28 * 28}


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
