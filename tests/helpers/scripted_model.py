"""The whole HTTP API on a loopback port, in front of a model that says what a test tells it to."""

import asyncio
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

from tandem.cluster.ingress.api.app import Api
from tandem.cluster.ingress.response_store_client import ResponseStoreActor, ResponseStoreClient
from tandem.cluster.ingress.served_models import ServedModels
from tandem.cluster.ray_settings import free_port
from tandem.core.config import ServeConfig
from tandem.core.output_tokens import PromptReport, Tokens
from tandem.text.renderer import Renderer
from tests.cluster import raw_http
from tests.helpers.tiny_models import VOCAB
from tests.helpers.top_logprobs import pack_top

CONTEXT = 4000
TOP = tuple((100 + rank, -1 - rank / 8) for rank in range(20))


class LocalStore(ResponseStoreClient):
    """The actor's object, with no Ray."""

    def __init__(self, capacity):
        super().__init__(capacity)
        with (
            patch.object(ResponseStoreActor, "_exit_when_orphaned", lambda _: None),
            patch("tandem.cluster.ingress.response_store_client.BackgroundTasks"),
        ):
            self._local = ResponseStoreActor()

    async def _call(self, method, *args):
        return await method(self._local, *args) if self.capacity else None


class ScriptedModel:
    """It is its own dispatcher. Each request gets the next of `answers`, or else "ok", in steps of
    `step` tokens and within its max_tokens; then `error`, if one is set."""

    def __init__(self, folder, store_bytes=1 << 20, **settings):
        self.requests, self.answers, self.step, self.error, self.cached = [], [], 1, None, 0
        self.preparing = self.reserving = nullcontext
        self.require_room = lambda *_: None
        self.renderer = Renderer(folder, VOCAB, CONTEXT)
        config = ServeConfig(**{"model": "scripted"} | settings)
        cluster_client = SimpleNamespace(
            models=ServedModels(config),
            weight_version=AsyncMock(return_value=0),
            dispatcher=self,
            view=None,
            require_awake=lambda: None,
            pool_tokens=AsyncMock(return_value=CONTEXT),
        )
        self.app = Api(
            config, self.renderer, cluster_client, AsyncMock(), LocalStore(store_bytes)
        ).app

    @property
    def prompt(self):
        """The last request's, as text."""
        return self.renderer.tokenizer.decode(self.requests[-1].tokens)

    def next_answer(self):
        return self.answers.pop(0) if self.answers else "ok"

    @contextmanager
    def running(self, generation):
        self.requests.append(generation.request)
        task = asyncio.create_task(self._answer(generation))
        try:
            yield
        finally:
            task.cancel()

    async def _answer(self, generation):
        request, params = generation.request, generation.request.params
        text = self.next_answer()
        ids = [*self.renderer.encode(text, False), *request.end_tokens[: self.error is None]]
        room = request.max_length - request.prompt_length
        ids, reason = ids[:room], None if self.error else "length" if len(ids) > room else "stop"
        scored = (request.prompt_length - 1) * (params.prompt_logprobs is not None)
        report = PromptReport(self.cached, ((-9.0, TOP[: params.prompt_logprobs]),) * scored)
        for at in range(0, len(ids), self.step):
            new, is_last = ids[at : at + self.step], at + self.step >= len(ids)
            logprobs = [-index / 16 for index in range(at, at + len(new))]
            tops = [pack_top(TOP[: params.logprobs])] * len(new) if params.logprobs else ()
            generation.receive(
                Tokens("", at, new, logprobs, (is_last and reason) or None, tops, report)
            )
            await asyncio.sleep(0)
        if self.error:
            generation.fail(self.error)

    @contextmanager
    def serving(self):
        """Sets `url`."""
        with raw_http.serving(self.app, free_port()) as port:
            self.url = f"http://127.0.0.1:{port}"
            yield self
