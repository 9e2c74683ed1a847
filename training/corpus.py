"""Tasks from the user's own text: a plain file, or JSON Lines."""

import itertools
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, StrictInt, ValidationError

from tandem.core.errors import RequestError, TandemError, first_validation_error
from tandem.core.json_records import json_records, read_lines, refuse_misspellings
from tandem.text.chat.messages import Message
from tandem.text.renderer import Renderer
from tandem.training.teacher import HELD_OUT_EVERY, Task, is_held_out

MAX_BYTES = 256 << 20
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class _Record(BaseModel):
    """Other keys, such as an id or a source, are ignored."""

    messages: list[Message] | None = Field(default=None, fail_fast=True)
    prompt: str | None = None
    completion: str | None = None
    text: str | None = None
    token_ids: list[StrictInt] | None = Field(default=None, fail_fast=True)


@dataclass(frozen=True)
class _Chunk:
    content: str | list[int]
    is_prompt: bool = False  # the model writes what follows it
    is_chat: bool = False  # so it has its special tokens already


class Corpus:
    """Opening it checks every record. Text is tokenized only when its turn comes."""

    def __init__(
        self,
        path: Path,
        renderer: Renderer,
        vocab_size: int,
        length: int,
        should_continue: Callable[[int], bool] = lambda records: True,
    ) -> None:
        self._renderer, self._vocab_size, self._length = renderer, vocab_size, length
        documents = []
        for location, record in _read_records(path):
            try:
                documents.append(self._document(record))
            except RequestError as error:
                raise TandemError(f"{location}: {error}") from None
            if len(documents) % 1000 == 0 and not should_continue(len(documents)):
                break
        total = sum(len(document.content) for document in documents)
        size = min(max(total // HELD_OUT_EVERY, 64), 8 * length)
        self._chunks = [chunk for document in documents for chunk in _split(document, size)]
        if len(self._chunks) < 2:
            raise TandemError(f"{path} has too little text to learn from and to hold some out")

    def tasks(self, seed: int) -> Iterator[Task]:
        """Yields tasks forever. After one epoch, the model continues from places in the text."""
        rng, length = random.Random(seed), self._length
        chunks = rng.sample(self._chunks, len(self._chunks))
        for step in itertools.count():
            epoch, index = divmod(step, len(chunks))
            chunk = chunks[index]
            tokens, held_out = self._tokens(chunk), is_held_out(index)
            if not (epoch or held_out or chunk.is_prompt):
                for start in range(0, len(tokens), length - 1):
                    yield Task(tokens[start : start + length - 1])
            elif not (epoch and held_out):
                end = len(tokens) if chunk.is_prompt else rng.randint(1, len(tokens))
                yield Task(tokens[:end][-(length // 2) :], length // 2, held_out=held_out)

    def _document(self, record: _Record) -> _Chunk:
        if record.token_ids:
            if not all(0 <= token < self._vocab_size for token in record.token_ids):
                raise RequestError(None, f"token_ids must run from 0 to {self._vocab_size - 1}")
            return _Chunk(record.token_ids)
        if self._renderer.tokenizer is None:
            raise RequestError(None, "the model has no tokenizer; give records with token_ids")
        if record.messages:
            text = self._renderer.render_chat(record.messages)
            return _Chunk(text, is_prompt=record.messages[-1].role != "assistant", is_chat=True)
        if record.text:
            return _Chunk(record.text)
        if not record.model_fields_set:
            raise RequestError(None, "a record needs text, messages, prompt or token_ids")
        return _Chunk((record.prompt or "") + (record.completion or ""), not record.completion)

    def _tokens(self, chunk: _Chunk) -> list[int]:
        tokenizer = self._renderer.tokenizer
        if isinstance(chunk.content, list):
            return chunk.content
        assert tokenizer is not None
        text = chunk.content.encode(errors="replace").decode()  # JSON allows half an emoji
        return tokenizer.encode(text, add_special_tokens=not chunk.is_chat) or [0]


def _read_records(path: Path) -> Iterator[tuple[str, _Record]]:
    """Yields each record with its file and line, for error messages."""
    if path.is_file() and (size := path.stat().st_size) > MAX_BYTES:
        raise TandemError(f"{path} has {size:,} bytes; give a part of at most {MAX_BYTES:,}")
    text = read_lines(path)
    if path.suffix.lower() not in _JSON_SUFFIXES and not re.match(r'\s*\{\s*"', text):
        yield str(path), _Record(text=text)
        return
    for location, item in json_records(path, text):
        fields = {"text": item} if isinstance(item, str) else item
        if not isinstance(fields, dict):
            raise TandemError(f"{location}: a record must be an object or a string")
        try:
            record = _Record.model_validate(fields)
        except ValidationError as error:
            raise TandemError(
                "{}: {} {}".format(location, *first_validation_error(error))
            ) from None
        if not (record.text or record.messages or record.token_ids):
            known = _Record.model_fields
            missing = tuple(name for name in known if name not in fields)
            refuse_misspellings(location, (key for key in fields if key not in known), missing)
        yield location, record


def _split(document: _Chunk, size: int) -> Iterator[_Chunk]:
    """Splits into chunks of at most `size` characters or ids, before a space if there is one."""
    content, start = document.content, 0
    if document.is_prompt:
        content = content[-max(size, 4096) :]
        size = len(content)
    while start < len(content):
        end = start + size
        if isinstance(content, str) and end < len(content):
            end = max(content.rfind(" ", start + size // 2, end), 0) or end
        part, start = content[start:end], end
        if not (isinstance(part, str) and part.isspace()):
            yield _Chunk(part, document.is_prompt, document.is_chat)
