"""Turns a request's reasoning options into template variables and sampling parameters."""

from collections.abc import Mapping

from tandem.cluster.ingress.api.generate.request import GenerateRequest, ReasoningOptions
from tandem.core.errors import RequestError, short_repr
from tandem.core.sampling_params import SamplingParams
from tandem.text.chat.messages import ChatOptions
from tandem.text.renderer import Renderer

# Tokens of reasoning, for a model whose template does not read reasoning_effort.
EFFORT_BUDGETS = {
    "minimal": 512,
    "low": 2048,
    "medium": 8192,
    "high": None,
    "xhigh": None,
    "max": None,
}


def chat_reasoning(
    options: ChatOptions, asked: GenerateRequest, renderer: Renderer
) -> tuple[ChatOptions, SamplingParams]:
    reasoning = asked.reasoning
    if reasoning.effort and renderer.template_reads("reasoning_effort"):
        level = _template_effort(reasoning.effort, renderer.reasoning_marks.efforts)
        options = options.with_template_kwargs(reasoning_effort=level)
        if reasoning.effort != "none":
            reasoning = reasoning._replace(effort=None, is_wanted=True)
    is_off = options.chat_template_kwargs.get("enable_thinking") is False
    params = asked.params if is_off else with_reasoning(asked.params, reasoning, renderer)
    return options.with_template_kwargs(enable_thinking=params.enable_thinking), params


def with_reasoning(
    params: SamplingParams, reasoning: ReasoningOptions, renderer: Renderer
) -> SamplingParams:
    """What `params` say already wins."""
    effort, is_wanted, budget = reasoning
    changes: dict[str, object]
    if effort == "none":
        changes = {"enable_thinking": False}
    elif (effort or is_wanted) and renderer.reasoning:
        budget = _budget_for(effort) if effort and budget is None else budget
        changes = {"enable_thinking": True, "reasoning_max_tokens": budget}
    else:
        return params
    unset = {name: value for name, value in changes.items() if getattr(params, name) is None}
    return params.model_copy(update=unset)


def _template_effort(effort: str, nearest: Mapping[str, str] | None) -> str | None:
    if nearest is None:
        return None if effort == "none" else effort
    if effort not in nearest:
        raise _unknown_effort(effort)
    return nearest[effort]


def _budget_for(effort: str) -> int | None:
    if effort not in EFFORT_BUDGETS:
        raise _unknown_effort(effort)
    return EFFORT_BUDGETS[effort]


def _unknown_effort(effort: str) -> RequestError:
    return RequestError(
        "reasoning_effort",
        f"reasoning_effort is {short_repr(effort)}; use none, {', '.join(EFFORT_BUDGETS)}",
    )
