"""Small tokenizers and short templates with the traits of each family's published ones."""

import base64
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from tests.helpers.tiny_models import edit_json

KIMI_RANKS = [*(bytes([byte]) for byte in range(256)), b"in", b"th", b"the", b'{"', b"\xe4\xb8"]


class Family(NamedTuple):
    model_type: str
    template: str
    special: str  # tokens, of which the first is the only end token that the folder names
    plain: str = ""
    tool_format: str | None = None
    reasoning: str = ""  # how the model writes the reasoning @


def _each(items, body):
    return f"{{% for {items} %}}{body}{{% endfor %}}"


def _if(condition, body, otherwise=""):
    return f"{{% if {condition} %}}{body}{{% else %}}{otherwise}{{% endif %}}"


def _refuse(condition):
    return _if(condition, "{{ raise_exception('unsupported') }}")


def _calls(body):
    return _each("c in m.tool_calls or ()", body)


def _values(body):
    return _each("k, v in c.function.arguments | items", body)


NL, TEXT, NAME = "{{ '\\n' }}", "{{ m.content }}", "{{ c.function.name }}"
JSON, BARE = "{{ c.function.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
TOOLS, PROMPT = _if("tools", "{{ tools | tojson }}"), "add_generation_prompt"
THOUGHT = _if("m.reasoning_content", "<think>{{ m.reasoning_content }}</think>")
MESSAGES = "m in messages"
# Calls and results do not count.
ALTERNATES = _each(
    "m in messages if m.role in ('user', 'assistant') and not m.tool_calls",
    _refuse("m.role != loop.cycle('user', 'assistant')"),
)


def _mistral(assistant):
    result = _refuse("m.tool_call_id | length != 9") + "[TOOL_RESULTS]{{ m.tool_call_id }}" + TEXT
    others = _if("m.role == 'tool'", result, f"[INST]{TEXT}[/INST]")
    turn = _refuse("m.role == 'system' and not loop.first")
    turn += _if("m.role == 'assistant'", assistant + "</s>", others)
    return ALTERNATES + TOOLS + _each(MESSAGES, turn)


_LISTED = '{"name": "' + NAME + '", "arguments": ' + JSON + ', "id": "{{ c.id }}"}'
_THINKING_PARTS = _each(
    "p in m.content", _if("p.thinking", "[THINK]{{ p.thinking }}[/THINK]", "{{ p.text }}")
)
_MISTRAL_TOKENS = "</s> [INST] [/INST] [TOOL_CALLS] [TOOL_RESULTS]"
_GLM_CALL = f"{NL}<tool_call>{NAME}{NL}"
_GLM_CALL += _values(f"<arg_key>{{{{ k }}}}</arg_key>{NL}<arg_value>{BARE}</arg_value>{NL}")
_GLM_HEADER = _if("m.role == 'tool'", "<|observation|>", "<|{{ m.role }}|>") + NL
_KIMI_CALL = f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{JSON}<|tool_call_end|>"
_KIMI_CALLS = f"<|tool_calls_section_begin|>{_calls(_KIMI_CALL)}<|tool_calls_section_end|>"
_KIMI_TURN = "{{ m.role }}<|im_middle|>" + _if("m.tool_call_id", "Return of {{ m.tool_call_id }}:")
_MINIMAX_CALL = f'<invoke name="{NAME}">{NL}'
_MINIMAX_CALL += _values(f'<parameter name="{{{{ k }}}}">{BARE}</parameter>{NL}') + f"</invoke>{NL}"
_MINIMAX_CALLS = f"<minimax:tool_call>{NL}{_calls(_MINIMAX_CALL)}</minimax:tool_call>"
_QWEN_CALL = f"<tool_call>{NL}<function={NAME}>{NL}"
_QWEN_CALL += _values(f"<parameter={{{{ k }}}}>{NL}{BARE}{NL}</parameter>{NL}")
_QWEN_CALL += f"</function>{NL}</tool_call>"

# Results are shown with their calls, and the text after both. Only calls have their reasoning.
_GEMMA_VALUE = "{{ k }}:" + _if("v is string", '<|"|>{{ v }}<|"|>', "{{ v }}")
_GEMMA_VALUE += _if("not loop.last", ",")
_GEMMA_CALL = f"<|tool_call>call:{NAME}{{{{ '{{' }}}}{_values(_GEMMA_VALUE)}}}<tool_call|>"
_GEMMA_CALL += _each("r in messages if r.tool_call_id == c.id", "<|tool_response>{{ r.content }}")
_GEMMA_TURN = "<|turn>{{ 'system' if loop.first and m.role == 'developer' else m.role }}" + NL
_GEMMA_TURN += _if(
    "m.reasoning and m.tool_calls", f"<|channel>thought{NL}{{{{ m.reasoning }}}}<channel|>"
)
_GEMMA_TURN += _calls(_GEMMA_CALL) + TEXT + "<turn|>"
_GEMMA_PROMPT = _if("messages[-1].role == 'tool'", f"<|channel>thought{NL}", f"<|turn>model{NL}")

# One call a message; text beside it stands for its reasoning, and both go once there is an answer.
_HARMONY_ANSWERED = "messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
_HARMONY_ANSWERED += " | rejectattr('tool_calls') | list"
_HARMONY_CALL = _refuse("m.content and m.thinking") + _if(
    f"(m.content or m.thinking) and not {_HARMONY_ANSWERED}",
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>",
)
_HARMONY_CALL += _each(
    "c in m.tool_calls[:1]",
    f"<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>",
)
_HARMONY_ROLE = "{{ 'developer' if m.role == 'system' else m.role }}"
_HARMONY_TURN = f"<|start|>{_HARMONY_ROLE}" + _if("m.role == 'assistant'", "<|channel|>final")
_HARMONY_TURN += (
    "<|message|>" + _if("m.role == 'tool'", "{{ m.content | tojson }}", TEXT) + "<|end|>"
)
_HARMONY_DEFAULTS = _each(
    "t in tools or ()",
    _each("p in t.function.parameters.properties.values() if p.enum", "{{ '' + p.default }}"),
)
_HARMONY = "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}"
_HARMONY += f"{TOOLS}{_HARMONY_DEFAULTS}<|end|>"
_HARMONY += _each(MESSAGES, _if("m.tool_calls", _HARMONY_CALL, _HARMONY_TURN))

FAMILIES = {
    "mistral_list": Family(
        "mixtral",
        _mistral(_if("m.tool_calls", f"[TOOL_CALLS] [{_calls(_LISTED)}]", TEXT)),
        _MISTRAL_TOKENS,
        tool_format="mistral",
    ),
    "magistral": Family(
        "mistral",
        _mistral(
            _if("m.content is string", TEXT, _THINKING_PARTS)
            + _calls(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}")
        ),
        f"{_MISTRAL_TOKENS} [ARGS] [THINK] [/THINK]",
        tool_format="mistral",
        reasoning="[THINK]@[/THINK]",
    ),
    "phi4_mini": Family(
        "phi3",
        _each(
            MESSAGES,
            "<|{{ m.role }}|>"
            + TEXT
            + _if("m.tools", "{{ '<|tool|>' + m.tools }}<|/tool|>")
            + "<|end|>",
        )
        + _if(PROMPT, "<|assistant|>"),
        "<|endoftext|> <|end|> <|system|> <|user|> <|assistant|>",
        "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|>",
        "phi4_mini_json",
    ),
    "glm45": Family(
        "glm4_moe",
        TOOLS
        + _each(MESSAGES, _GLM_HEADER + THOUGHT + TEXT + _calls(f"{_GLM_CALL}</tool_call>"))
        + _if(PROMPT, "<|assistant|>" + _if("enable_thinking is false", f"{NL}<think></think>")),
        "<|endoftext|> <|system|> <|user|> <|assistant|> <|observation|>",
        "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        "glm45",
        "\n<think>@</think>\n",
    ),
    "kimi_k2": Family(
        "kimi_k2",
        TOOLS
        + _each(
            MESSAGES, _KIMI_TURN + THOUGHT + TEXT + _if("m.tool_calls", _KIMI_CALLS) + "<|im_end|>"
        )
        + _if(PROMPT, "assistant<|im_middle|>"),
        "[EOS] <|im_end|> <|im_middle|>",
        "<think> </think> <|tool_calls_section_begin|> <|tool_calls_section_end|> "
        "<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
        "kimi_k2",
        "<think>@</think>",
    ),
    "minimax_m2": Family(
        "minimax_m2",
        TOOLS
        + _each(
            MESSAGES,
            "]~b]{{ m.role }}" + THOUGHT + TEXT + _if("m.tool_calls", _MINIMAX_CALLS) + "[e~[",
        )
        + _if(PROMPT, f"]~b]ai{NL}<think>{NL}"),
        "[e~[ ]~b]",
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
        "minimax_m2",
        "@</think>\n\n",
    ),
    "qwen3_5": Family(
        "qwen3_5",
        TOOLS
        + _each(
            MESSAGES,
            "<|im_start|>{{ m.role }}" + THOUGHT + TEXT + _calls(_QWEN_CALL) + "<|im_end|>",
        )
        + _if(PROMPT, f"<|im_start|>assistant{NL}<think>{NL}"),
        "<|endoftext|> <|im_start|> <|im_end|>",
        "<think> </think> <tool_call> </tool_call>",
        "qwen3_coder",
        "@</think>\n\n",
    ),
    "gemma4": Family(
        "gemma4",
        TOOLS
        + _each("m in messages if m.role != 'tool'", _GEMMA_TURN)
        + _if(PROMPT, _GEMMA_PROMPT),
        '<eos> <|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> '
        "<|tool_response>",
        tool_format="gemma4",
        reasoning="<|channel>thought\n@<channel|>",
    ),
    "gemma3": Family(
        "gemma3_text",
        _each(
            MESSAGES,
            _refuse("m.role != loop.cycle('user', 'assistant')")
            + f"<start_of_turn>{{{{ m.role }}}}{NL}{TEXT}<end_of_turn>{NL}",
        ),
        "<eos> <start_of_turn> <end_of_turn>",
    ),
    "gpt_oss": Family(
        "gpt_oss",
        _HARMONY + _if(PROMPT, "<|start|>assistant"),
        "<|return|> <|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|>",
        tool_format="openai",
        reasoning="<|channel|>analysis<|message|>@<|end|><|start|>assistant",
    ),
}


def save_family(folder, name):
    """Adds the tokenizer and the template. config.json names the family if it names no other."""
    family = FAMILIES[name]
    added = dict.fromkeys(family.special.split(), True) | dict.fromkeys(family.plain.split(), False)
    settings = {"eos_token": next(iter(added)), "chat_template": family.template}
    if name == "kimi_k2":
        lines = (f"{base64.b64encode(token).decode()} {i}\n" for i, token in enumerate(KIMI_RANKS))
        (folder / "tiktoken.model").write_text("".join(lines))
        listed = enumerate(({"[BOS]": True} | added).items(), len(KIMI_RANKS))
        settings["added_tokens_decoder"] = {i: {"content": t, "special": s} for i, (t, s) in listed}
    else:
        tokenizer = _with_pieces() if name.startswith(("gemma", "mistral")) else _with_bytes()
        tokenizer.add_tokens([AddedToken(t, special=s, normalized=False) for t, s in added.items()])
        tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", **settings)
    if not (folder / "config.json").exists():
        edit_json(folder / "config.json", model_type=family.model_type)
    return folder


def _with_bytes():
    merges = [tuple(pair) for pair in ('{"', '":', "th", "in", "an")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _with_pieces():
    """In SentencePiece's style, with bytes for the characters that it lacks."""
    merges = [tuple(pair) for pair in ("▁t", "th", "▁▁")]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁theo", *map("".join, merges), "<b>"]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_tokens([AddedToken("<b>", normalized=False)])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
