"""The tool formats by name, and which of them a chat template has."""

import re
from typing import NamedTuple

from tandem.text.tool_calls.base import ToolFormat
from tandem.text.tool_calls.deepseek import DeepSeekV3, DeepSeekV31
from tandem.text.tool_calls.gemma4 import Gemma4
from tandem.text.tool_calls.glm import Glm45
from tandem.text.tool_calls.harmony import Harmony
from tandem.text.tool_calls.json_formats import Ernie45, Hermes, Llama3Json, Pangu, Phi4Mini
from tandem.text.tool_calls.kimi_k2 import KimiK2
from tandem.text.tool_calls.minimax_m2 import MiniMaxM2
from tandem.text.tool_calls.mistral import Mistral
from tandem.text.tool_calls.qwen3_coder import Qwen3Coder
from tandem.text.tool_calls.tools import Function, Tool

# The keys are the values of --tool-call-parser.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "ernie45": Ernie45(),
    "deepseek_v3": DeepSeekV3(),
    "deepseek_v31": DeepSeekV31(),
    "qwen3_coder": Qwen3Coder(),
    "pangu": Pangu(),
    "mistral": Mistral(),
    "phi4_mini_json": Phi4Mini(),
    "glm45": Glm45(),
    "kimi_k2": KimiK2(),
    "minimax_m2": MiniMaxM2(),
    "gemma4": Gemma4(),
    "openai": Harmony(),
}


class ShownCall(NamedTuple):
    """A prompt in which a template wrote a call of `name`, with `value` among its arguments."""

    prompt: str
    name: str
    value: str


def detect_tool_format(template_source: str, shown: ShownCall | None = None) -> ToolFormat | None:
    """The format in which the template writes calls; None if it is not one of ours.

    Families share tags, so a format must also be able to read the call that the template wrote.
    """
    source = template_source.replace('\\"', '"')  # as quotes are written in a Jinja string
    for tool_format in TOOL_FORMATS.values():
        if tool_format.matches(source) and (shown is None or _reads(tool_format, shown)):
            return tool_format
    return None


def _reads(tool_format: ToolFormat, shown: ShownCall) -> bool:
    tools = [Tool(function=Function(name=shown.name))]
    openings = filter(None, (tool_format.opening or "{", tool_format.other_opening))
    for start in re.finditer("|".join(map(re.escape, openings)), shown.prompt):
        _, calls = tool_format.parser(tools, False).feed(shown.prompt[start.start() :], final=True)
        if calls and calls[0].name == shown.name and shown.value in calls[0].arguments:
            return True
    return False
