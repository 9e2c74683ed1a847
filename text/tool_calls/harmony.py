"""gpt-oss's calls. A call is a message of the harmony format whose header names a recipient.

`text/reasoning/channels.py` takes the other messages apart, and passes these on whole.
"""

import re
from collections.abc import Mapping

from tandem.text.structured_output.grammar import json_rule, literal
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.parser import PartialCall, ToolParser
from tandem.text.tool_calls.scanner import SPACE, Step

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

_NAMESPACE = "functions."
_RECIPIENT = re.compile(r"(?:^|[\s>])to=([^\s<]+)")
_UNTIL_TAG = re.compile(r"[^<]*")


def recipient(header: str) -> str | None:
    """The tool that a message is for. Its name stands before the channel or after it."""
    found = _RECIPIENT.search(header)
    return found[1] if found and found[1] not in ("all", "assistant", "user") else None


class _Parser(ToolParser):
    def _read_calls(self, opening: str) -> Step[bool]:
        scanner = self._scanner
        header = [(yield from scanner.read_run(_UNTIL_TAG))]
        while (tag := (yield from self._read_tag([MESSAGE, CHANNEL, CONSTRAIN]))) != MESSAGE:
            if not tag:
                return (yield from self._drop_if_cut_off())
            header += [tag, (yield from scanner.read_run(_UNTIL_TAG))]
        if not (name := (recipient("".join(header)) or "").removeprefix(_NAMESPACE)):
            return False
        self._accept(call := PartialCall(name))
        yield from scanner.read_run(SPACE)
        call.complete = yield from self._read_arguments(call)
        scanner.taken.clear()
        return True


class Harmony(ToolFormat):
    opening, closing = START, CALL
    inner = (CHANNEL, CONSTRAIN, MESSAGE, END)
    end_tags = (CALL, RETURN)
    parser_type = _Parser

    def matches(self, template_source: str) -> bool:
        return all(tag in template_source for tag in (START, CHANNEL, MESSAGE, CALL))

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        """From just after the role. An end token follows, so the model makes one call at a time."""
        name, channel = f" to={_NAMESPACE}{call.name}", tags[CHANNEL]
        before, after = (
            f'{literal(name)} {channel} "commentary"',
            f'{channel} "commentary" {literal(name)}',
        )
        kind = f'(" json" | " "? {tags[CONSTRAIN]} "json")?'
        return (
            f"{rule}: ({before} | {after}) {kind} {tags[MESSAGE]} {rule}_arguments\n"
            f"{rule}_arguments: {json_rule(call.arguments, lenient=not call.strict)}"
        )

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        return "call"
