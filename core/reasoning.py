"""Where a request's reasoning begins and ends. csrc/reasoning_budget.h follows the same rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Reasoning(NamedTuple):
    """It begins in the prompt, or with an opening token that comes first in the output. The first
    closing token ends it for good."""

    opening: int
    closing: int
    has_begun: bool  # in the prompt
    max_tokens: int  # between the opening and the closing token

    def goes_on(self, was_on: bool, index: int, token: int) -> bool:
        """Whether it is under way after the output's token at `index`."""
        return token != self.closing if was_on else index == 0 and token == self.opening


@dataclass(frozen=True)
class ReasoningMarks:
    """How a model sets its reasoning apart from its answer."""

    opening: str
    closing: str
    lead: str = ""  # what the model writes before the opening tag
    label: str = ""  # and after it
    has_channels: bool = False  # the harmony format, where a message's header says what it is
    efforts: Mapping[str, str] | None = None  # if the model knows only some: the nearest to each


THINK_MARKS = ReasoningMarks("<think>", "</think>")
GLM_MARKS = ReasoningMarks("<think>", "</think>", lead="\n")
MISTRAL_MARKS = ReasoningMarks("[THINK]", "[/THINK]")
GEMMA4_MARKS = ReasoningMarks("<|channel>", "<channel|>", label="thought\n")
HARMONY_MARKS = ReasoningMarks(
    "<|channel|>",
    "<|end|>",
    has_channels=True,
    efforts=dict.fromkeys(("none", "minimal", "low"), "low")
    | {"medium": "medium"}
    | dict.fromkeys(("high", "xhigh", "max"), "high"),
)

# The values of --reasoning-parser, which are vLLM's.
REASONING_PARSERS = {
    "deepseek_r1": THINK_MARKS,
    "deepseek_v3": THINK_MARKS,
    "ernie45": THINK_MARKS,
    "gemma4": GEMMA4_MARKS,
    "glm45": GLM_MARKS,
    "glm47": GLM_MARKS,
    "kimi_k2": THINK_MARKS,
    "mimo": THINK_MARKS,
    "minimax_m2": THINK_MARKS,
    "minimax_m2_append_think": THINK_MARKS,
    "mistral": MISTRAL_MARKS,
    "openai_gptoss": HARMONY_MARKS,
    "qwen3": THINK_MARKS,
    "seed_oss": ReasoningMarks("<seed:think>", "</seed:think>"),
}
