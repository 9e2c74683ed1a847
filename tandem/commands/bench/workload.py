"""What to send and when: prompts of a given length, and times of arrival."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

MAX_TOKENS = 10_000_000
HASH_BLOCK_TOKENS = 512  # what one of Mooncake's hash_ids stands for

Rate = float | Literal["trace"]
Prompt = str | list[int] | list[dict[str, Any]]

# Common words of one length, so that most tokenizers give each the same number of tokens.
_VOCABULARY = (
    "act add age ago air all and any arm art ask bad bag bar bed big bit box boy bus but buy can "
    "car cat cup cut day did dog dry ear eat end eye far few fit fly for fun gas get got had has "
    "her him his hit hot how ice its job key law lay led leg let lot low man map may men met mix "
    "net new nor not now off oil old one our out own pay per put ran red run sat saw say sea see "
    "set she sit six sky son sun tax ten the too top try two use war was way who why win yet you"
)
_WORDS = tuple(_VOCABULARY.split())


@dataclass(frozen=True)
class RequestSpec:
    prompt: Prompt | int  # or the number of tokens of a random prompt
    output_tokens: int  # 0 where a trace does not say, until the plan fills it in
    seconds: float | None = None  # after the trace's first request
    hash_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class PromptSizing:
    """How many tokens the server counts in a prompt of random words."""

    tokens_per_word: float = 1
    overhead: float = 0  # tokens of the chat template and the like

    def words_for(self, tokens: int) -> int:
        return max(1, round((tokens - self.overhead) / self.tokens_per_word))


def random_words(seed: str, count: int) -> list[str]:
    return random.Random(seed).choices(_WORDS, k=count)


def make_prompt(item: RequestSpec, index: int, sizing: PromptSizing, salt: str) -> Prompt:
    """Random prompts share a prefix only if their salt and their first hash ids are the same."""
    if not isinstance(item.prompt, int):
        return item.prompt
    count, words = sizing.words_for(item.prompt), list[str]()
    per_block = max(1, round(HASH_BLOCK_TOKENS / sizing.tokens_per_word))
    for block in item.hash_ids:
        words += random_words(f"{salt} block {block}", min(per_block, count - len(words)))
    return " ".join(words + random_words(f"{salt} request {index}", count - len(words)))


def arrival_times(items: Sequence[RequestSpec], rate: Rate, speed: float, seed: int) -> list[float]:
    """Seconds from the start. Every rate stretches one Poisson pattern, so that rates compare."""
    if rate == "trace":
        return [(item.seconds or 0) / speed for item in items]
    rng = random.Random(f"{seed} arrivals")
    return list(accumulate((rng.expovariate(1) / rate for _ in items[1:]), initial=0.0))
