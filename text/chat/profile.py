"""Learns, once, how a template wants a chat, by having it render small ones."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, product

from tandem.core.errors import RequestError
from tandem.media.attachment import Attachment
from tandem.text.chat import rewrites
from tandem.text.chat.markers import MarkedChat
from tandem.text.chat.rewrites import Rewrite
from tandem.text.chat.turns import Call, Turn
from tandem.text.tool_calls.base import ToolFormat
from tandem.text.tool_calls.formats import ShownCall
from tandem.text.tool_calls.harmony import Harmony
from tandem.text.tool_calls.json_formats import Phi4Mini
from tandem.text.tool_calls.kimi_k2 import KimiK2

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thoughts")
THINKING_PART = "content"  # in place of a key: the reasoning is a part of the content


@dataclass(frozen=True)
class Profile:
    rewrites: frozenset[Rewrite] = frozenset()
    # All, for a template that showed none: one of its variables may yet turn reasoning on.
    reasoning_keys: tuple[str, ...] = REASONING_KEYS
    # gpt-oss's template quotes a result as a JSON string, which the harmony format does not.
    has_verbatim_results: bool = False

    def adding(self, *more: Rewrite) -> "Profile":
        return replace(self, rewrites=self.rewrites.union(more))

    def with_fallbacks(self) -> list["Profile"]:
        """For a chat of a shape that no probe had. The last needs only user and assistant turns."""
        roles = self.adding(rewrites.systems_as_user, rewrites.join_same_role, rewrites.user_first)
        return [self, roles, roles.adding(rewrites.calls_as_text, rewrites.results_as_user)]


# Gives the prompt, or raises RequestError if the template fails or leaves something out.
Show = Callable[[MarkedChat, Profile], str]

_SYSTEM, _DEVELOPER, _USER, _ANSWER = (
    Turn(role, ("text",)) for role in ("system", "developer", "user", "assistant")
)
_CALLS = tuple(Call("probe", {}, f"call_{letter * 24}") for letter in "abc")
_CALLING = [Turn("assistant", calls=(call,)) for call in _CALLS]
_RESULTS = [Turn("tool", ("text",), tool_call_id=call.id) for call in _CALLS]
_ROUND = [_USER, _CALLING[0], _RESULTS[0]]


def _round(**changes: object) -> list[Turn]:
    return [_USER, replace(_CALLING[0], **changes), _RESULTS[0]]  # type: ignore[arg-type]


def _in_two_parts(*turns: Turn) -> list[Turn]:
    return [replace(turn, content=turn.content * 2) for turn in turns]


_TEXT_BESIDE_CALLS = [*_round(content=("text",)), _ANSWER, _USER]
# A chat, and the rewrites that may make it show, from the least change to the greatest.
_PROBES: tuple[tuple[list[Turn], tuple[Rewrite, ...]], ...] = (
    ([_USER, _USER, _ANSWER, _ANSWER, _USER], (rewrites.join_same_role,)),
    ([_ANSWER, _USER], (rewrites.user_first,)),
    ([_SYSTEM, _USER, _ANSWER, _USER], (rewrites.systems_as_user,)),
    ([_SYSTEM, _DEVELOPER, _USER], (rewrites.join_first_systems,)),
    ([_USER, _ANSWER, _SYSTEM, _USER], (rewrites.later_systems_as_user,)),
    (
        [*_ROUND, _ANSWER, _USER, _CALLING[1], _RESULTS[1]],
        (
            rewrites.arguments_as_text,
            rewrites.null_content,
            rewrites.name_results,
            rewrites.short_call_ids,
            rewrites.results_as_user,
            rewrites.calls_as_text,
        ),
    ),
    ([*_ROUND, _USER], (rewrites.alternate_around_calls,)),
    (_TEXT_BESIDE_CALLS, (rewrites.text_before_calls,)),
    ([*_round(calls=_CALLS), *_RESULTS[1:]], (rewrites.one_call_a_turn,)),
    (_round(calls=(replace(_CALLS[0], arguments="{"),)), (rewrites.wrap_broken_arguments,)),
    (_in_two_parts(_SYSTEM, _USER, _ANSWER, *_ROUND), (rewrites.join_texts,)),
    (
        [*_ROUND[:2], replace(_RESULTS[0], content=("text", Attachment("image", "")))],
        (rewrites.result_media_as_user,),
    ),
)


def find_profile(show: Show, tool_format: ToolFormat | None) -> Profile:
    """`tool_format` is the one whose signs the template has."""
    profile = _find_reasoning_key(show, _find_rewrites(show))
    if rewrites.text_before_calls in profile.rewrites:
        chat = _with_marked_reasoning(_round(content=("text",)))
        options = (profile, profile.adding(rewrites.reasoning_with_calls))
        profile = next((option for option in options if _try(show, chat, option)), profile)
    # What these models need, though their templates would show a chat without it.
    if isinstance(tool_format, KimiK2):
        return profile.adding(rewrites.numbered_call_ids)
    if isinstance(tool_format, Harmony):
        return replace(profile.adding(rewrites.text_as_preamble), has_verbatim_results=True)
    if isinstance(tool_format, Phi4Mini) and rewrites.calls_as_text in profile.rewrites:
        return profile.adding(rewrites.calls_as_tagged_list)
    return profile


def _find_rewrites(show: Show) -> Profile:
    profile = Profile()
    if not _knows_developer(show):
        profile = profile.adding(rewrites.developer_as_system)
    for turns, candidates in _PROBES:
        chat = MarkedChat(turns)
        options = (profile.adding(*subset) for subset in _subsets(candidates))
        profile = next((option for option in options if _try(show, chat, option)), profile)
    chat = MarkedChat(_TEXT_BESIDE_CALLS)
    if not chat.texts_are_in_order(_try(show, chat, profile)):  # Gemma 4's puts the results first
        split = profile.adding(rewrites.text_before_calls)
        if (prompt := _try(show, chat, split)) and chat.texts_are_in_order(prompt):
            return split
    return profile


def _find_reasoning_key(show: Show, profile: Profile) -> Profile:
    for key in (*REASONING_KEYS, THINKING_PART):
        option = replace(profile, reasoning_keys=(key,))
        # Many templates show only the reasoning since the user's last message.
        chats = map(_with_marked_reasoning, ([_USER, _ANSWER], _ROUND))
        if any(_try(show, chat, option) for chat in chats):
            return option
    return profile


def show_call(show: Show, profile: Profile) -> ShownCall | None:
    """An example of how the template writes a call, if it writes any."""
    chat = MarkedChat(_ROUND)
    if rewrites.calls_as_text in profile.rewrites or not (prompt := _try(show, chat, profile)):
        return None
    [call] = chat.turns[1].calls
    assert isinstance(call.arguments, dict)
    return ShownCall(prompt, call.name, call.arguments["key"])


def _knows_developer(show: Show) -> bool:
    """A template that prints whatever role it is given says nothing of what the model knows."""

    def shown(role: str, *before: Turn) -> str:
        chat = MarkedChat([*before, replace(_DEVELOPER, role=role), _USER])
        return _try(show, chat, Profile()).lower().replace(role, "developer")

    first, second = shown("developer"), shown("developer", _SYSTEM)
    is_printed = first == shown("madeuprole") or second == shown("madeuprole", _SYSTEM) != ""
    return bool(first) and not is_printed


def _with_marked_reasoning(turns: list[Turn]) -> MarkedChat:
    chat = MarkedChat(turns)
    chat.turns[1] = replace(chat.turns[1], reasoning=chat.mark("the reasoning"))
    return chat


def _subsets(items: Sequence[Rewrite]) -> Iterator[Iterator[Rewrite]]:
    """Every subset without an item comes before any with it or with a later one."""
    return (compress(items, reversed(bits)) for bits in product((0, 1), repeat=len(items)))


def _try(show: Show, chat: MarkedChat, profile: Profile) -> str:
    try:
        return show(chat, profile)
    except RequestError:
        return ""
