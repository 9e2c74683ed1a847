"""What a tool format is: how one family of models writes calls."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tandem.text.tool_calls.parser import CallTags, ToolParser
from tandem.text.tool_calls.tools import Tool


class CallSchema(NamedTuple):
    """What a grammar must hold the calls of one tool to."""

    name: str
    arguments: dict[str, Any]  # a JSON schema
    strict: bool  # if not, what cannot be enforced is left out


def is_literal(expression: str) -> bool:
    """Whether a marker's expression is text, which a terminal may contain, and not a token."""
    return expression.startswith('"')


class ToolFormat(CallTags, ABC):
    """In the methods for grammars, `tags` has the Lark expression for each marker."""

    parser_type: type[ToolParser]
    end_tags: tuple[str, ...] = ()  # tokens that end a turn, and that not every folder names

    def parser(self, tools: Sequence[Tool], parallel: bool) -> ToolParser:
        """A parser for one answer. With no tools, it only removes the wrapper."""
        return self.parser_type(self, tools, parallel)

    @abstractmethod
    def matches(self, template_source: str) -> bool:
        """Whether a chat template has the signs of this format."""

    @abstractmethod
    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        """Lark rules that define `rule` as one call. Any others have names that start with it."""

    def calls_rules(
        self, calls: Sequence[CallSchema], several: bool, tags: Mapping[str, str]
    ) -> list[str]:
        """Rules that define `calls` as all that follows the first opening tag, and `other_calls`
        as all that follows the other opening, if there is one."""
        names = [f"call{index}" for index in range(len(calls))]
        return [
            f"calls: {self.calls_expression(several, tags)}",
            f"call: {' | '.join(names)}",
            *(self.call_rules(name, call, tags) for name, call in zip(names, calls, strict=True)),
        ]

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        """All that follows the first opening tag, in Lark, where `call` is a call of any tool."""
        block = f'"\\n" call "\\n" {tags[self.closing]}'
        return f'{block} ("\\n" {tags[self.opening]} {block})*' if several else block
