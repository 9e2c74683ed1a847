"""How the real-traffic benchmark judges a stream and searches for the highest rate."""

from itertools import accumulate

import pytest

from benchmarks.common.http_client import Stream
from benchmarks.gpu.real_traffic import is_within_limits, print_row, search_rates


@pytest.mark.parametrize(
    ("first_token", "gaps", "is_within"),
    [
        (0.9, [], True),
        (1.1, [0.01], False),
        (0.1, [0.01] * 99 + [0.06], False),
        (0.1, [0.01] * 100 + [0.06], True),  # from 101 gaps on, the longest is past the p99
        (0.1, [0.01] * 100 + [0.06] * 2, False),
    ],
)
def test_a_stream_must_meet_both_limits(first_token, gaps, is_within):
    assert is_within_limits(Stream(0, list(accumulate([first_token, *gaps])))) == is_within


@pytest.mark.parametrize(
    ("capacity", "row"),
    [
        (4, "| a | 4 | 3: 90%; 4: 90%; 5: 89% |"),
        (2, "| a | 2 | 2: 90%; 3: 89% |"),
        (0, "| a | 0 | 1: 89%; 2: 89%; 3: 89% |"),
    ],
)
def test_the_search_ends_at_a_rate_that_passes_beside_one_that_fails(capacity, row, capsys):
    print_row("a", search_rates(lambda rate: 0.9 if rate <= capacity else 0.89, first=3))
    assert capsys.readouterr().out == row + "\n"
