"""The stop matcher against a naive one, and its cost where stops nearly match."""

import time

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tandem.text.stop_strings import StopMatcher, StopStrings


def naive(stops, pieces, keeps_match):
    """For each piece, all the text that is final by then, and whether a stop has ended it."""
    text = ""
    for count, piece in enumerate(pieces, 1):
        text += piece
        if found := [(text.find(stop), len(stop)) for stop in stops if stop in text]:
            start, size = min(found)
            yield text[: start + size * keeps_match], True
            return
        held = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in stops))
        yield text if count == len(pieces) else text[: next(held, len(text))], False


def matched(stops, pieces, keeps_match):
    matcher, text = StopMatcher(stops, keeps_match), ""
    for count, piece in enumerate(pieces, 1):
        final, has_stopped = matcher.feed(piece, count == len(pieces))
        yield (text := text + final), has_stopped
        if has_stopped:
            return


@st.composite
def cases(draw):
    letters = draw(st.sampled_from(["ab", "abc", "a\0", "aé🦜", "\ufffd\u0161a", "🦜\uf99c"]))
    stops = draw(st.lists(st.text(letters, min_size=1, max_size=7), min_size=1, max_size=5))
    return stops, draw(st.lists(st.text(letters + "x", max_size=4), max_size=16))


@settings(max_examples=1000)
@given(cases(), st.booleans())
@example((["bc", "abcd"], ["a", "bcd"]), True)
@example((["abc", "ab"], ["", "a", "", "bc"]), True)
@example((["aab"], ["a", "a", "a", "a", "b"]), False)
def test_it_gives_what_a_naive_search_gives_after_every_piece(case, keeps_match):
    stops, pieces = case
    assert [*matched(StopStrings(stops), pieces, keeps_match)] == [
        *naive(stops, pieces, keeps_match)
    ]


def test_texts_that_share_an_automaton_do_not_share_a_place_in_it():
    stops = StopStrings(["ab"])
    first, second = StopMatcher(stops, False), StopMatcher(stops, False)
    assert [first.feed("a", False), second.feed("b", False)] == [("", False), ("b", False)]
    assert first.feed("b", False) == ("", True)


def test_long_stops_that_nearly_match_cost_microseconds_a_character():
    """Trying each start with each stop takes some 10 ms a character here."""
    stops = ["a" * (1022 - index) + "b" * (1 + index) for index in range(32)]
    stops += ["a" * index + "b" + "a" * (1022 - index) for index in range(32)]
    began = time.thread_time()
    matcher = StopMatcher(StopStrings(stops), False)
    text = "".join(matcher.feed(piece, False)[0] for piece in ("a" * 1999 + "c") * 10)
    assert len(text) == 20_000
    assert time.thread_time() - began < 2
