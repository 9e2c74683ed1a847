"""The few requests before the load: which model, whether it answers, and how it counts."""

import time

from pydantic import BaseModel, Field, ValidationError

from tandem.commands.bench.client import Client, Outcome
from tandem.commands.bench.workload import Sizing, random_words
from tandem.commands.remote_server import Remote
from tandem.commands.terminal import printable
from tandem.core.errors import TandemError

_FEW_WORDS, _MORE_WORDS = 4, 36
_OUTPUT_TOKENS = 4
_ADVICE = {  # by a word in the server's refusal
    "ignore_eos": "add --no-ignore-eos",
    "stream_options": "add --extra-body '{\"stream_options\": null}'",
    "max_completion_tokens": "try another --length-field",
    "template": "add --endpoint completions",
}


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] = Field(min_length=1)


async def only_model(remote: Remote) -> str:
    url = f"{remote.api}/models"
    status, body = await remote.get(url)
    try:
        names = [model.id for model in _Models.model_validate_json(body).data]
    except ValidationError:
        fault = f"{url} lists no model (HTTP {status})"
        raise TandemError(f"{fault}; check the URL, or give --model") from None
    if len(names) > 1:
        listed = printable(", ".join(names), 200)
        raise TandemError(f"{url} lists {len(names)} models ({listed}); choose one with --model")
    return names[0]


async def measure_sizing(client: Client, remote: Remote, seed: int) -> Sizing:
    """Two prompts give the line from words to tokens. They also warm the server up."""
    few = await _prompt_tokens(client, remote, random_words(f"{seed} few", _FEW_WORDS))
    more = await _prompt_tokens(client, remote, random_words(f"{seed} more", _MORE_WORDS))
    if few is None or more is None or more <= few:
        return Sizing()
    per_word = (more - few) / (_MORE_WORDS - _FEW_WORDS)
    return Sizing(per_word, few - per_word * _FEW_WORDS)


async def _prompt_tokens(client: Client, remote: Remote, words: list[str]) -> int | None:
    now = time.perf_counter()
    outcome = Outcome(now, now, _OUTPUT_TOKENS)
    await client.send(client.body(" ".join(words), _OUTPUT_TOKENS), outcome)
    if (error := outcome.error) is None:
        return outcome.prompt_tokens
    if outcome.status is None:
        raise remote.unreachable(error)
    if outcome.status == 401:
        raise remote.key_refused()
    fitting = (advice for word, advice in _ADVICE.items() if word in error)
    advice = next(fitting, "check the URL, --model and --endpoint, or try --no-ignore-eos")
    raise TandemError(f"a trial request to {remote.api} failed ({error}); {advice}")
