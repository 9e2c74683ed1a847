"""Reads a request's body and media, and runs its preprocessing in threads off the event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

from fastapi import Request

from tandem.cluster.ingress.api.body_limits import MAX_BODY_BYTES
from tandem.cluster.ingress.api.body_reader import BodyReader
from tandem.cluster.ingress.api.memory_budget import MemoryBudget
from tandem.cluster.ingress.api.openai.protocol import ChatBody, TokenizeBody
from tandem.cluster.ingress.api.openai.response_builder import ResponseBuilder
from tandem.cluster.ingress.api.preprocessor import BodyT, ParsedBody, Preprocessor
from tandem.cluster.ingress.api.request_log import get_request_id, log_body
from tandem.media.connector import MediaContext

Result = TypeVar("Result")

_LARGE_BODY_BYTES = 256 << 10
_MAX_MEDIA_THREADS = 8


class AsyncPreprocessor:
    """Each slow kind of work has its own threads, so no ordinary request queues behind it."""

    def __init__(
        self, preprocessor: Preprocessor, body_reader: BodyReader, media_budget: MemoryBudget | None
    ) -> None:
        """`media_budget` is None for a model that takes only text."""
        self._preprocessor = preprocessor
        self._body_reader = body_reader
        self._media_budget = media_budget
        self._text_threads = ThreadPoolExecutor()
        self._large_body_threads = ThreadPoolExecutor()
        self._grammar_threads = ThreadPoolExecutor()
        media_threads = min(max(os.cpu_count() or 0, 2), _MAX_MEDIA_THREADS)
        self._image_threads = ThreadPoolExecutor(media_threads)
        self._video_threads = ThreadPoolExecutor(media_threads // 2)

    async def process(
        self,
        request: Request,
        body_type: type[BodyT],
        work: Callable[[ParsedBody[BodyT], MediaContext], Result],
        resources: ExitStack,
        admit: Callable[[], None] = lambda: None,
    ) -> Result:
        """Parses the body, downloads its media, and calls `work` on them in a thread.

        The memory of any images and videos stays reserved until `resources` is closed.
        `admit` is called once the body has arrived, and may refuse the request.
        """
        reserve = None
        if self._media_budget and body_type in (ChatBody, TokenizeBody):
            reserve = resources.enter_context(self._media_budget.reservation())
        request_id, run = get_request_id(request), asyncio.get_running_loop().run_in_executor

        def parse_and_work_if_text(data: bytes) -> ParsedBody[BodyT] | Result:
            """One trip to a thread is enough for a request with no media."""
            log_body(request_id, data)
            parsed = self._preprocessor.parse(body_type, data)
            return parsed if parsed.attachments else work(parsed, MediaContext())

        async with self._body_reader.reading(request, reserve) as data:
            admit()
            is_large = len(data) > _LARGE_BODY_BYTES
            threads = self._large_body_threads if is_large else self._text_threads
            outcome = await run(threads, parse_and_work_if_text, data)
        if not isinstance(outcome, ParsedBody):
            return outcome

        assert reserve
        reserve(min(len(data), MAX_BODY_BYTES))  # the reader has reserved the rest
        connector = self._preprocessor.input_processor.media
        media_context = await connector.download(outcome.attachments, reserve)
        has_video = any(attachment.modality == "video" for attachment in outcome.attachments)
        threads = self._video_threads if has_video else self._image_threads
        return await run(threads, work, outcome, media_context)

    async def check_grammar(self, builder: ResponseBuilder, field: str) -> None:
        """Raises RequestError, naming `field`, if the choices' grammar cannot be enforced."""
        request = builder.choices[0].generation.request  # all choices have the same grammar
        if request.grammar:
            check = self._preprocessor.input_processor.check
            await asyncio.get_running_loop().run_in_executor(
                self._grammar_threads, check, request, field, len(builder.choices)
            )
