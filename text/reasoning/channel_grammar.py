"""Writes the Lark grammar of a turn in the harmony format, for structured output and for calls."""

from collections.abc import Mapping

from tandem.core.sampling_params import StructuredOutputs
from tandem.text.reasoning.channels import ANALYSIS, ROLE, Place
from tandem.text.structured_output.grammar import structured_output_grammar
from tandem.text.tool_calls.grammar import ANY_TEXT, call_rules, tag_expressions
from tandem.text.tool_calls.harmony import CHANNEL, CONSTRAIN, END, MESSAGE, START, Harmony
from tandem.text.tool_calls.tools import ToolOptions


def channel_grammar(
    options: ToolOptions, ids: Mapping[str, int], constraint: StructuredOutputs | None, place: Place
) -> str:
    """`place` is where the prompt ends. In the reasoning, the grammar starts after that."""
    rules, tags = tag_expressions(Harmony(), ids)
    channel, message = tags[CHANNEL], tags[MESSAGE]
    rules += [f'header: {tags[START]} "{ROLE}"', f"TEXT: {ANY_TEXT}"]
    rules.append(f'analysis: {channel} "{ANALYSIS}" {message} TEXT {tags[END]} header')
    is_forced = options.tool_choice not in ("auto", "none")
    endings = []
    if options.active_tools:
        rules += call_rules(options, Harmony(), tags)
        endings.append("calls")
    if not is_forced:
        rules.append(
            structured_output_grammar(constraint, "answer") if constraint else "answer: TEXT"
        )
        endings.append(f'{channel} "final" (" "? {tags[CONSTRAIN]} "json")? {message} answer')
    if not (is_forced or constraint):
        endings.append(f'{channel} "commentary" {message} TEXT {tags[END]} header turn')
    rules.append(f"turn: {' | '.join(endings)}")
    starts = {
        "header": "analysis? turn",
        "between": "header analysis? turn",
        "analysis": "header turn",
    }
    in_text = f"{tags[END]} header turn" if is_forced else "answer"
    return "\n".join([*rules, f"start: {starts.get(place, in_text)}"]) + "\n"
