"""A tokenizer with think and tool tokens for the small random models, and templates to match."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.tiny_models import edit_json

THINK, END_THINK = 3, 4
_TAGS = ["<|im_start|>", "<pad>", "<|im_end|>", "<think>", "</think>"]
_TOOL_TAGS = ["<tool_call>", "</tool_call>", "<response>", "</response>"]
_MERGES = [tuple(pair) for pair in ('{"', '":', '",', '"}', 'Ġ"', "ĊĊ", "ye", "no", "th", "in")]

# Qwen's layout. `think` says what the prompt does with the think block.
TEMPLATE = """\
{% if tools %}<|im_start|>system
Call a function like this: <tool_call>{"name": ..., "arguments": ...}</tool_call>
{% for tool in tools %}{{ tool.function | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if think == "always" or (think == "open" and enable_thinking is not false) %}<think>
{% elif think == "open" or think == "closed" %}<think>

</think>

{% endif %}
{% endif %}"""

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 99},
        "unit": {"enum": ["°C", "°F"]},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}


def tool(name, parameters=None, **more):
    given = {"parameters": parameters} if parameters else {}
    return {"type": "function", "function": {"name": name, **given, **more}}


def add_tokenizer(folder, tool_tokens=True):
    """Writes a tokenizer to `folder`. It has fewer tokens than the model, as is usual."""
    tags = _TAGS + _TOOL_TAGS * tool_tokens
    pieces = [*tags, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(tag, special="think" not in tag) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token="<|im_end|>", chat_template=TEMPLATE)
    return folder


def with_think_tokens(source, folder):
    """Copies SmolLM2 to `folder`, with two unused tokens renamed to think tags."""
    for path in source.iterdir():
        if path.name.startswith(("tokenizer", "special_tokens")):
            text = path.read_text().replace("<reponame>", "<think>")
            (folder / path.name).write_text(text.replace("<repo_name>", "</think>"))
        elif path.is_file():
            (folder / path.name).symlink_to(path)
    return json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
