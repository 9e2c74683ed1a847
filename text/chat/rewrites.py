"""Ways to restate a chat for a template that cannot show it as it is. None loses any of it."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, groupby, pairwise, takewhile, zip_longest

from tandem.core.json_types import write_json
from tandem.media.attachment import Attachment
from tandem.text.chat.messages import Parts
from tandem.text.chat.turns import Call, Turn
from tandem.text.tool_calls import harmony, kimi_k2
from tandem.text.tool_calls.json_formats import Phi4Mini

Rewrite = Callable[[list[Turn]], Iterable[Turn]]

_INSTRUCTIONS = ("system", "developer")


def developer_as_system(turns: list[Turn]) -> Iterator[Turn]:
    return (replace(turn, role="system") if turn.role == "developer" else turn for turn in turns)


def join_first_systems(turns: list[Turn]) -> list[Turn]:
    first = _first_instructions(turns)
    return [_joined(first), *turns[len(first) :]] if first else turns


def later_systems_as_user(turns: list[Turn]) -> list[Turn]:
    """They stay in place, so the prompt before them stays cached."""
    first = _first_instructions(turns)
    return [*first, *systems_as_user(turns[len(first) :])]


def systems_as_user(turns: list[Turn]) -> Iterator[Turn]:
    return (replace(turn, role="user") if turn.role in _INSTRUCTIONS else turn for turn in turns)


def short_call_ids(turns: list[Turn]) -> Iterator[Turn]:
    """Nine letters and digits, which Mistral's templates demand. An id of that form is kept."""
    given = (i for turn in turns for i in (turn.tool_call_id, *(call.id for call in turn.calls)))
    ids: dict[str | None, str] = {i: i for i in given if i and re.fullmatch("[a-zA-Z0-9]{9}", i)}
    unused = (new for number in count() if (new := f"c{number:08}") not in ids)

    def short(call_id: str | None) -> str:
        return ids.get(call_id) or ids.setdefault(call_id, next(unused))

    for turn in turns:
        calls = tuple(replace(call, id=short(call.id)) for call in turn.calls)
        result_id = short(turn.tool_call_id) if turn.role == "tool" else None
        yield replace(turn, calls=calls, tool_call_id=result_id)


def numbered_call_ids(turns: list[Turn]) -> Iterator[Turn]:
    """Kimi's, in which the model reads and writes the function's name."""
    numbers, waiting = count(), defaultdict[str | None, deque[str]](deque)  # by the id as sent
    for turn in turns:
        if turn.calls:
            waiting.clear()
        calls = [replace(c, id=kimi_k2.call_id(c.name, next(numbers))) for c in turn.calls]
        for sent, call in zip(turn.calls, calls, strict=True):
            waiting[sent.id].append(str(call.id))
        if turn.role == "tool" and (ids := waiting[turn.tool_call_id]):
            turn = replace(turn, tool_call_id=ids.popleft())
        yield replace(turn, calls=tuple(calls))


def name_results(turns: list[Turn]) -> Iterator[Turn]:
    names: dict[str | None, str] = {}
    for turn in turns:
        names |= {call.id: call.name for call in turn.calls}
        is_unnamed = turn.role == "tool" and not turn.name
        yield replace(turn, name=names.get(turn.tool_call_id)) if is_unnamed else turn


def text_before_calls(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.calls and not turn.is_blank:
            yield replace(turn, calls=())
            yield replace(turn, content=(), reasoning=None)
        else:
            yield turn


def reasoning_with_calls(turns: list[Turn]) -> Iterator[Turn]:
    """It moves on to the calls that follow, for a template that shows no other reasoning."""
    held = None
    for turn, following in zip_longest(turns, turns[1:]):
        if held:
            turn, held = replace(turn, reasoning=held), None
        elif following and following.calls and not (following.reasoning or turn.calls):
            turn, held = replace(turn, reasoning=None), turn.reasoning
        yield turn


def text_as_preamble(turns: list[Turn]) -> Iterator[Turn]:
    """gpt-oss's template has no place for the text beside calls, which is a message of its own
    after the reasoning. So it goes with the reasoning, for as long as the template shows that."""
    answers = (i for i, turn in enumerate(turns) if turn.role == "assistant" and not turn.calls)
    last_answer = max(answers, default=-1)
    header = f"{harmony.END}{harmony.START}assistant{harmony.CHANNEL}commentary{harmony.MESSAGE}"
    for index, turn in enumerate(turns):
        texts = [part for part in turn.content if isinstance(part, str)]
        is_plain = not turn.is_blank and len(texts) == len(turn.content)
        if turn.calls and is_plain and index > last_answer:
            reasoning = (turn.reasoning or "") + header + "\n".join(texts)
            turn = replace(turn, content=(), reasoning=reasoning)
        yield turn


def result_media_as_user(turns: list[Turn]) -> Iterator[Turn]:
    """The images and videos of a run of tool results follow it in a user's message."""
    for role, run in groupby(turns, lambda turn: turn.role):
        media: list[Attachment] = []
        for turn in run:
            if role == "tool":
                media += [part for part in turn.content if isinstance(part, Attachment)]
                turn = replace(turn, content=tuple(p for p in turn.content if isinstance(p, str)))
            yield turn
        if media:
            yield Turn("user", tuple(media))


def one_call_a_turn(turns: list[Turn]) -> Iterator[Turn]:
    """Each call comes just before its result. The results keep their order, and so their images."""
    starts = [index for index, turn in enumerate(turns) if turn.role != "tool" or not index]
    for start, end in pairwise([*starts, len(turns)]):
        turn, *results = turns[start:end]
        if len(turn.calls) < 2:
            yield from turns[start:end]
            continue
        places = {result.tool_call_id: place for place, result in enumerate(results)}
        first, *others = sorted(turn.calls, key=lambda call: places.get(call.id, len(results)))
        split = [replace(turn, calls=(first,)), *(Turn(turn.role, calls=(c,)) for c in others)]
        yield from filter(None, chain.from_iterable(zip_longest(split, results)))


def wrap_broken_arguments(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        calls = (
            replace(call, arguments={"arguments": call.arguments}, sent={})
            if isinstance(call.arguments, str)
            else call
            for call in turn.calls
        )
        yield replace(turn, calls=tuple(calls))


def arguments_as_text(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        yield replace(turn, calls=tuple(replace(c, arguments=c.arguments_text) for c in turn.calls))


def calls_as_text(turns: list[Turn]) -> Iterator[Turn]:
    """In Hermes's form, like the results below, since it is the one that most models know."""
    for turn in turns:
        lines = (f"<tool_call>\n{_as_object(call)}\n</tool_call>" for call in turn.calls)
        yield _with_calls_as(turn, "\n".join(lines))


def calls_as_tagged_list(turns: list[Turn]) -> Iterator[Turn]:
    """In Phi-4-mini's form, whose template shows no calls."""
    for turn in turns:
        items = ", ".join(map(_as_object, turn.calls))
        yield _with_calls_as(turn, f"{Phi4Mini.opening}[{items}]{Phi4Mini.closing}")


def results_as_user(turns: list[Turn]) -> Iterator[Turn]:
    for turn in turns:
        if turn.role == "tool":
            parts = [("<tool_response>",), turn.content, ("</tool_response>",)]
            turn = Turn("user", _join_parts(parts, "\n"), turn.calls)
        yield turn


def join_same_role(turns: list[Turn]) -> Iterator[Turn]:
    for role, run in groupby(turns, lambda turn: "" if turn.calls else turn.role):
        same = list(run)
        yield from [_joined(same)] if role in ("user", "assistant") else same


def alternate_around_calls(turns: list[Turn]) -> Iterator[Turn]:
    """Mistral's templates pass over calls and results when they check that roles alternate. An
    empty message goes before each one that would then follow another of its role."""
    last_role, follows_calls = "", False
    for turn in turns:
        if turn.calls or turn.role == "tool":
            follows_calls = True
        elif turn.role in ("user", "assistant"):
            if follows_calls and turn.role == last_role:
                yield Turn("assistant" if turn.role == "user" else "user")
            last_role, follows_calls = turn.role, False
        yield turn


def user_first(turns: list[Turn]) -> list[Turn]:
    """An empty message of the user's comes before an opening one of the assistant's."""
    first = _first_instructions(turns)
    rest = turns[len(first) :]
    return [*first, Turn("user"), *rest] if rest and rest[0].role == "assistant" else turns


def join_texts(turns: list[Turn]) -> Iterator[Turn]:
    """Only a user's message keeps its texts as separate parts."""
    for turn in turns:
        yield turn if turn.role == "user" else replace(turn, content=_join_parts([turn.content]))


def null_content(turns: list[Turn]) -> Iterator[Turn]:
    return (replace(t, has_null_content=True) if t.calls and t.is_blank else t for t in turns)


_ORDER: tuple[Rewrite, ...] = (
    developer_as_system,
    join_first_systems,
    later_systems_as_user,
    systems_as_user,
    name_results,
    short_call_ids,
    numbered_call_ids,
    result_media_as_user,
    calls_as_tagged_list,
    calls_as_text,
    text_as_preamble,
    text_before_calls,
    reasoning_with_calls,
    one_call_a_turn,
    results_as_user,
    wrap_broken_arguments,
    arguments_as_text,
    join_same_role,
    alternate_around_calls,
    user_first,
    join_texts,
    null_content,
)


def rewrite(turns: list[Turn], rewrites: Collection[Rewrite]) -> list[Turn]:
    for step in sorted(rewrites, key=_ORDER.index):
        turns = list(step(turns))
    return turns


def _as_object(call: Call) -> str:
    name = write_json(call.name, ensure_ascii=False)
    return f'{{"name": {name}, "arguments": {call.arguments_text}}}'


def _with_calls_as(turn: Turn, text: str) -> Turn:
    if not turn.calls:
        return turn
    content = () if turn.is_blank else turn.content
    return replace(turn, content=_join_parts([content, (text,)]), calls=())


def _first_instructions(turns: list[Turn]) -> list[Turn]:
    return list(takewhile(lambda turn: turn.role in _INSTRUCTIONS, turns))


def _joined(turns: list[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    return replace(
        turns[0],
        content=_join_parts(turn.content for turn in turns),
        calls=tuple(call for turn in turns for call in turn.calls),
        reasoning="\n\n".join(turn.reasoning for turn in turns if turn.reasoning),
    )


def _join_parts(contents: Iterable[Parts], separator: str = "\n\n") -> Parts:
    """Neighbouring texts become one: with a newline within a content, and `separator` between."""

    def merged(parts: Iterable[str | Attachment], between: str) -> Iterator[str | Attachment]:
        for is_text, run in groupby(filter(None, parts), lambda part: isinstance(part, str)):
            same = list(run)
            yield from [between.join(map(str, same))] if is_text else same

    return tuple(merged(chain.from_iterable(merged(parts, "\n") for parts in contents), separator))
