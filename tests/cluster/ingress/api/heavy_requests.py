"""Requests that take the ingress as much work as its limits allow, for `add_tokenizer`'s models."""

import json

from tests.helpers.chat_tokenizer import tool

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
# In that tokenizer: "a", and the first byte of a character of four.
LETTER_A, HALF_CHARACTER = 73, 181
HIGH_ID = 300  # Python allocates each int from 257 on


def forcing(token):
    return {"logit_bias": {str(token): 100}, "ignore_eos": True}


def near_stops(count=64, length=1023):
    """A run of the letter a matches a start of each at every position, and never all of one."""
    starts = [length - 1 - index if index % 2 else length // 2 + index for index in range(count)]
    return [("a" * max(start, 0) + "b").ljust(length, "a") for start in starts]


def full_rows():
    """The largest values of the fields that each choice takes along to its actor."""
    return {
        "logit_bias": {str(token): 0.5 for token in range(331)},
        "bad_token_sequences": [[HIGH_ID]] * 1024,
        "stop_token_sequences": [[HIGH_ID] * 3] * 512,
        "cache_salt": "s" * 1024,
    }


# JSON of about so many values, in the shapes that take longest to parse, copy, write or free.
FILLERS = {
    "integers": lambda count: [HIGH_ID] * count,
    "fractions": lambda count: [1.2345e-300] * (count // 2),
    "long integers": lambda count: [10**4000] * (count // 500),
    "strings": lambda count: [f"{index:x}" for index in range(count * 3 // 4)],
    "members": lambda count: {f"{index:x}": 0 for index in range(count * 3 // 4)},
    "lists": lambda count: [[HIGH_ID] * 3] * (count // 4 - 9),
    "objects": lambda count: [{"a": []}] * (count // 8 - 9),
}


def _call(**function):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": function}]}]}


def _as_members(value):
    return value if isinstance(value, dict) else {"unknown": value}


def _hidden_text(value):
    """JSON in a string. `encode` then escapes its punctuation, which no count of bytes sees."""
    text = json.dumps(value, separators=(",", ":"))[: 3 << 20]
    return text.replace(",", "\x01").replace("[", "\x02")


# Each place of a chat's body that takes any JSON, with such a value there.
PLACES = {
    "an unknown field": lambda value: {"unknown": value},
    "an unsupported field": lambda value: {"suffix": value},
    "a number": lambda value: {"top_k": value},
    "a list of ids": lambda value: {"bad_token_sequences": value},
    "a tool": lambda value: {"tools": [tool("f", {"default": value})]},
    "a call's name": lambda value: _call(name=value, arguments="{}"),
    "a call's arguments": lambda value: _call(name="f", arguments=_hidden_text(value)),
    "a template's variable": lambda value: {"chat_template_kwargs": {"think": value}},
    "a schema": lambda value: {"guided_json": {"default": value}},
    "a schema's text": lambda value: {"guided_json": _hidden_text({"default": value})},
    "options": lambda value: {"structured_outputs": value},
    "a function": lambda value: {"tools": [tool("f", **_as_members(value))]},
    "the choices": lambda value: {"guided_choice": value},
}


def stuffed_chat(place, filler, count):
    return {"messages": HELLO, "max_tokens": 1} | PLACES[place](FILLERS[filler](count))


def encode(body):
    data = json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()
    return data.replace(b"\\u0001", b"\\u002c").replace(b"\\u0002", b"\\u005b")
