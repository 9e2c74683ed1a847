"""The formats in which a call is a JSON object with a name and arguments."""

import re
from collections.abc import Mapping, Sequence

from tandem.text.structured_output.grammar import json_rule, literal
from tandem.text.tool_calls.base import CallSchema, ToolFormat
from tandem.text.tool_calls.json_parser import BareJsonParser, JsonCallParser, JsonListParser


class JsonFormat(ToolFormat):
    parser_type = JsonCallParser
    arguments_key = "arguments"  # what the model is trained to write; the parser accepts either key

    def call_rules(self, rule: str, call: CallSchema, tags: Mapping[str, str]) -> str:
        head = literal(f'{{"name": {literal(call.name)}, "{self.arguments_key}": ')
        arguments = json_rule(call.arguments, lenient=not call.strict)
        return f'{rule}: {head} {rule}_arguments "}}"\n{rule}_arguments: {arguments}'


class Hermes(JsonFormat):
    opening, closing = "<tool_call>", "</tool_call>"

    def matches(self, template_source: str) -> bool:
        # Qwen3-Coder and GLM have the same tags around a body that is not JSON.
        return (
            self.opening in template_source
            and '"arguments"' in template_source
            and not re.search("<function=|<arg_key>", template_source)
            and ("<response>" in template_source) == bool(self.wrapper)
        )


class Ernie45(Hermes):
    wrapper = ("<response>", "</response>")


class Llama3Json(JsonFormat):
    parser_type = BareJsonParser
    arguments_key = "parameters"

    def matches(self, template_source: str) -> bool:
        shows_call = re.search(r'\{"name": .*"parameters":', template_source)
        return "<|start_header_id|>" in template_source and bool(shows_call)

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        return "call"  # Llama is trained to make one call at a time


class Pangu(JsonFormat):
    opening, closing = "[unused11]", "[unused12]"
    parser_type = JsonListParser

    def matches(self, template_source: str) -> bool:
        return self.opening in template_source and self.closing in template_source

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        more = '(", " call)*' if several else ""
        return f'("[" | "\\n[") call {more} "]" "\\n"? {tags[self.closing]}'


class Phi4Mini(JsonFormat):
    """The model writes its own tags, or `functools` if a template asks for that."""

    opening, closing, other_opening = "<|tool_call|>", "<|/tool_call|>", "functools["
    parser_type = JsonListParser

    def matches(self, template_source: str) -> bool:
        return "<|/tool|>" in template_source or "functools[" in template_source

    def calls_rules(
        self, calls: Sequence[CallSchema], several: bool, tags: Mapping[str, str]
    ) -> list[str]:
        more = '(", " call)*' if several else ""
        return [*super().calls_rules(calls, several, tags), f'other_calls: call {more} "]"']

    def calls_expression(self, several: bool, tags: Mapping[str, str]) -> str:
        return f'"[" other_calls {tags[self.closing]}'
