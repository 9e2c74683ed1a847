"""What a step encodes and where its tokens' embeddings come from, with no model."""

import random
from dataclasses import replace

import pytest

from tandem.core.block_hashes import prefix_hashes
from tandem.core.pictures import Picture, Size
from tandem.core.request import Request
from tandem.core.sampling_params import SamplingParams
from tandem.core.stats import Counters
from tandem.engine.batch_limits import EncoderLimits
from tandem.engine.scheduler.encoder_cache import EncoderCache


def picture(name, start, rows=2, columns=2, frames=1):
    return Picture(Size(frames, rows, columns), rows, columns, name.encode(), b"", start)


def request_with(*pictures, salt=None):
    length, params = pictures[-1].end + 3, SamplingParams(cache_salt=salt)
    return Request("", (0,) * length, length, length + 1, 0, (), params, pictures=pictures)


def encoded(cache, *requests):
    for entry, request in enumerate(requests):
        length = len(request.tokens)
        assert cache.add_chunk(request, range(length), entry) == length
    return [new.digest.decode() for new in cache.end_step().new]


def test_requests_share_a_pass_and_a_repeat_needs_none_unless_its_salt_differs():
    cache = EncoderCache(EncoderLimits(100, 100), counters := Counters())
    first, second = request_with(picture("a", 1)), request_with(picture("b", 3), picture("a", 9))
    assert encoded(cache, first, second) == ["a", "b"]
    assert encoded(cache, second) == []
    assert (counters.encoder_cache_queries, counters.encoder_cache_hits) == (5, 3)
    assert encoded(cache, request_with(picture("a", 1), salt="mine")) == ["a"]
    cache.reset_cache()
    assert encoded(cache, first) == ["a"]


def test_the_picture_that_was_used_longest_ago_makes_room():
    cache = EncoderCache(EncoderLimits(8, 8), Counters())
    order = [encoded(cache, request_with(picture(name, 1))) for name in "abacab"]
    assert order == [["a"], ["b"], [], ["c"], [], ["b"]]


def test_every_token_reads_its_own_row_however_tight_the_limits():
    rng, limits = random.Random(0), EncoderLimits(72, 24, patches_per_token=2)
    cache, held, cut_short = EncoderCache(limits, Counters()), {}, 0
    kinds = [picture(str(i), 0, 1 + i % 3, 1 + i % 5, 1 + i % 2) for i in range(12)]
    for _ in range(300):
        chunks = []
        for entry in range(3):
            first = replace(rng.choice(kinds), start=2)
            request = request_with(first, replace(rng.choice(kinds), start=first.end + 2))
            wanted = range(rng.randrange(first.end), len(request.tokens) - rng.randrange(4))
            count = cache.add_chunk(request, wanted, entry)
            assert count or entry, "a step's first chunk always runs"
            chunks += [(request, wanted[:count])] * bool(count)
            if count < len(wanted):
                cut_short += 1
                break
        inputs = cache.end_step()
        assert sum(2 * new.size.frames * new.tokens for new in inputs.new) <= limits.patches
        outputs = [(new.digest, i) for new in inputs.new for i in range(new.tokens)]
        held.update(zip(inputs.targets, outputs, strict=True))
        for entry, (request, chunk) in enumerate(chunks):
            right = {p.start + i: (p.digest, i) for p in request.pictures for i in range(p.tokens)}
            sources = inputs.marks[inputs.firsts[entry] :, 0][: len(chunk)]
            assert [held.get(source) for source in sources] == [*map(right.get, chunk)]
    assert cut_short > 50 and max(held) < limits.cache_tokens


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        (range(5), range(3)),
        (range(7), range(7)),
        (range(12), range(9)),
        (range(3, 4), range(3, 7)),  # the budget is smaller than the picture
        (range(5, 6), range(5, 7)),  # after a prefix hit inside it
        (range(5, 10), range(5, 9)),
        (range(3, 3), range(3, 3)),
    ],
)
def test_no_chunk_ends_inside_a_picture_whose_tokens_see_each_other(wanted, given):
    cache = EncoderCache(EncoderLimits(100, 100, unsplit_tokens=4), Counters())
    request = request_with(picture("a", 3), picture("b", 9))
    assert cache.add_chunk(request, wanted, 0) == len(given)


def test_a_blocks_hash_changes_from_the_marker_before_a_picture_on():
    def hashes(*pictures):
        return [value for value, _ in prefix_hashes([0] * 17, 4, None, pictures)]

    def shared(one, other):
        return [a == b for a, b in zip(one, other, strict=True)]

    cat = hashes(picture("cat", 8))
    assert shared(cat, hashes(picture("cat", 8))) == [True] * 4
    for other in (hashes(), hashes(picture("dog", 8)), hashes(picture("cat", 8, 1, 4))):
        assert shared(cat, other) == [True, False, False, False]
    assert shared(hashes(), hashes(picture("cat", 9))) == [True, True, False, False]
