"""The preprocessor and the response in the test's own process, with no cluster."""

import asyncio
import json
import pickle
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import AsyncMock

from tandem.cluster.ingress.api.anthropic.builder import MessagesBuilder
from tandem.cluster.ingress.api.anthropic.protocol import MessagesBody
from tandem.cluster.ingress.api.generation_response import GenerationResponse
from tandem.cluster.ingress.api.openai.chat_builder import ChatBuilder
from tandem.cluster.ingress.api.openai.completion_builder import CompletionBuilder
from tandem.cluster.ingress.api.openai.protocol import ChatBody, CompletionBody
from tandem.cluster.ingress.api.preprocessor import Preprocessor
from tandem.cluster.ingress.api.responses.builder import ResponsesBuilder
from tandem.cluster.ingress.api.responses.protocol import ResponsesBody
from tandem.cluster.ingress.served_models import ServedModels
from tandem.core.config import ServeConfig
from tandem.core.output_tokens import PromptReport, Tokens
from tandem.media.connector import MediaContext
from tandem.text.renderer import Renderer
from tests.cluster.ingress.api import heavy_requests as heavy
from tests.cluster.ingress.api.heavy_requests import LETTER_A
from tests.helpers.tiny_models import VOCAB
from tests.helpers.top_logprobs import pack_top

CONTEXT = 131_072
SCOPE = {"type": "http", "path": "/v1/completions"}
TOP = tuple((LETTER_A + rank, -rank / 7) for rank in range(20))

# By a key that the body begins with, or has near its start.
DIALECTS = {
    b'"input"': (ResponsesBody, partial(ResponsesBuilder, save=AsyncMock(return_value=True))),
    b'"system":': (MessagesBody, MessagesBuilder),
    b'"messages"': (ChatBody, ChatBuilder),
    b"": (CompletionBody, CompletionBuilder),
}


class Ingress:
    """Stands in for the dispatcher too: a choice gets all its tokens as soon as it starts."""

    def __init__(self, folder):
        self.renderer = Renderer(folder, VOCAB, CONTEXT)
        config = ServeConfig(model="tiny")
        self.preprocessor = Preprocessor(config, self.renderer, ServedModels(config))
        self.limits = self.renderer.limits(CONTEXT)
        self.output, self.error, self.started, self.open = [LETTER_A], None, 0, 0

    @contextmanager
    def running(self, generation):
        request, count = generation.request, len(self.output)
        tops = [pack_top(TOP[: request.params.logprobs])] * count if request.params.logprobs else ()
        scored = (request.prompt_length - 1) * (request.params.prompt_logprobs is not None)
        report = PromptReport(1, ((-1.0, TOP[: request.params.prompt_logprobs]),) * scored)
        report = pickle.loads(pickle.dumps(report))  # as it comes from an actor
        reason = None if self.error else "length"
        generation.receive(Tokens("", 0, self.output, [-0.5] * count, reason, tops, report))
        if self.error:
            generation.fail(self.error)
        self.started, self.open = self.started + 1, self.open + 1
        try:
            yield
        finally:
            self.open -= 1

    def prepare(self, body):
        data = body if isinstance(body, bytes) else heavy.encode(body)
        body_type, make_builder = next(v for key, v in DIALECTS.items() if key in data[:100])
        parsed = self.preprocessor.parse(body_type, data)
        request, _ = self.preprocessor.to_request(parsed)
        prepared = self.preprocessor.prepare(request, MediaContext(), "", self.limits)
        self.preprocessor.check_grammar(prepared)
        self.last_body = weakref.ref(parsed.body)
        return make_builder(prepared, parsed.body)

    async def answer(self, body, hang_up_when=lambda: False):
        """The messages that the response sends."""
        messages = []

        async def send(message):
            messages.append(message)

        async def receive():
            while not hang_up_when():
                await asyncio.sleep(0.001)
            return {"type": "http.disconnect"}

        builder = await asyncio.to_thread(self.prepare, body)
        await GenerationResponse(self, builder, ExitStack())(SCOPE, receive, send)
        assert self.open == 0
        return messages

    def text(self, body):
        start, *rest = asyncio.run(self.answer(body))
        data = b"".join(message["body"] for message in rest)
        assert not rest[-1].get("more_body")
        assert int(dict(start["headers"]).get(b"content-length", len(data))) == len(data)
        return data.decode()

    def chunks(self, body):
        *events, done, _ = self.text(body | {"stream": True}).split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]
