"""Finds what a template leaves out of a chat, by rendering the chat with markers for its texts."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tandem.text.chat.turns import Call, Turn

# Digits pass through any filter of case or escapes. A marker does not count as shown inside an
# object printed as Python, or inside a list of parts printed whole.
_MARKER = re.compile(r"""(?<!': ')(?<!"thinking": ")90817263\d{7}""")
_TOOL_MARKER = "marked_tool_54637281"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
MARKED_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {"name": _TOOL_MARKER, "description": _TOOL_MARKER, "parameters": _PARAMETERS},
}


class MarkedChat:
    """A chat of the same shape, with a marker for each text and for each call's arguments.

    The texts themselves cannot be searched for: they repeat, and templates trim and escape them.
    """

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._places: dict[str, str] = {}
        self._texts: set[str] = set()
        self.turns = [self._mark_turn(turn, f"messages[{i}]") for i, turn in enumerate(turns)]

    def mark(self, place: str) -> str:
        marker = f"90817263{len(self._places):07}"
        self._places[marker] = place
        return marker

    def first_missing(self, prompt: str) -> str | None:
        """The first part of the chat that its rendered form lacks."""
        shown = set(_MARKER.findall(prompt))
        return next((place for marker, place in self._places.items() if marker not in shown), None)

    def texts_are_in_order(self, prompt: str) -> bool:
        shown = [m for m in dict.fromkeys(_MARKER.findall(prompt)) if m in self._texts]
        return shown == sorted(shown)

    def _mark_turn(self, turn: Turn, place: str) -> Turn:
        content = tuple(
            self.mark(f"the text of {place}") if isinstance(part, str) and part.strip() else part
            for part in turn.content
        )
        self._texts.update(part for part in content if isinstance(part, str))
        calls = tuple(
            self._mark_call(call, f"the call {place}.tool_calls[{index}]")
            for index, call in enumerate(turn.calls)
        )
        return replace(turn, content=content, calls=calls, reasoning=turn.reasoning and "Hm.")

    def _mark_call(self, call: Call, place: str) -> Call:
        marker = self.mark(place)
        return Call(
            call.name, marker if isinstance(call.arguments, str) else {"key": marker}, call.id
        )


def shows_marked_tool(prompt: str) -> bool:
    return _TOOL_MARKER in prompt
