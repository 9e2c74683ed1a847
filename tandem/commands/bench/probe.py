"""Requests before the load: find the model, check that it answers, and size the prompts."""

import time

from pydantic import BaseModel, Field, ValidationError

from tandem.commands.bench.client import Client, RequestOutcome
from tandem.commands.bench.workload import PromptSizing, random_words
from tandem.commands.remote_server import RemoteServer
from tandem.commands.terminal import printable
from tandem.core.errors import TandemError

_SHORT_WORDS, _LONG_WORDS = 4, 36
_OUTPUT_TOKENS = 4
_ADVICE = {  # by a word in the server's error message
    "ignore_eos": "add --no-ignore-eos",
    "stream_options": "add --extra-body '{\"stream_options\": null}'",
    "max_completion_tokens": "try another --length-field",
    "template": "add --endpoint completions",
}


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


async def find_only_model(remote: RemoteServer) -> str:
    url = f"{remote.api}/models"
    status, body = await remote.get(url)
    try:
        names = [model.id for model in _Models.model_validate_json(body).data]
    except ValidationError:
        problem = f"{url} lists no model (HTTP {status})"
        raise TandemError(f"{problem}; check the URL, or give --model") from None
    if len(names) > 1:
        listed = printable(", ".join(names), 200)
        raise TandemError(f"{url} lists {len(names)} models ({listed}); choose one with --model")
    return names[0]


async def measure_sizing(client: Client, remote: RemoteServer, seed: int) -> PromptSizing:
    """Fits tokens to words from two prompts, which also warm the server up."""
    short = await _count_prompt_tokens(client, remote, random_words(f"{seed} few", _SHORT_WORDS))
    long = await _count_prompt_tokens(client, remote, random_words(f"{seed} more", _LONG_WORDS))
    if short is None or long is None or long <= short:
        return PromptSizing()
    per_word = (long - short) / (_LONG_WORDS - _SHORT_WORDS)
    return PromptSizing(per_word, short - per_word * _SHORT_WORDS)


async def _count_prompt_tokens(
    client: Client, remote: RemoteServer, words: list[str]
) -> int | None:
    now = time.perf_counter()
    outcome = RequestOutcome(now, now, _OUTPUT_TOKENS)
    await client.send(client.body(" ".join(words), _OUTPUT_TOKENS), outcome)
    if (error := outcome.error) is None:
        return outcome.prompt_tokens
    if outcome.status is None:
        raise remote.unreachable_error(error)
    if outcome.status == 401:
        raise remote.auth_error()
    matching = (advice for word, advice in _ADVICE.items() if word in error)
    advice = next(matching, "check the URL, --model and --endpoint, or try --no-ignore-eos")
    raise TandemError(f"a trial request to {remote.api} failed ({error}); {advice}")
