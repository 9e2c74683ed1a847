"""OpenAI's routes for completions, chats and models, with /tokenize and /detokenize."""

from datetime import UTC, datetime

from fastapi import FastAPI, Request, Response

from tandem.cluster.ingress.api.error_responses import speaks_anthropic
from tandem.cluster.ingress.api.generate.body import Body
from tandem.cluster.ingress.api.json_encoding import Json, json_response
from tandem.cluster.ingress.api.openai.chat_builder import ChatBuilder
from tandem.cluster.ingress.api.openai.completion_builder import CompletionBuilder
from tandem.cluster.ingress.api.openai.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from tandem.cluster.ingress.api.request_handler import RequestHandler


class OpenAIRoutes:
    body_types: dict[str, type[Body]] = {  # by path, for /openapi.json
        "/v1/chat/completions": ChatBody,
        "/v1/completions": CompletionBody,
        "/tokenize": TokenizeBody,
        "/detokenize": DetokenizeBody,
    }

    def __init__(self, handler: RequestHandler) -> None:
        self._handler = handler
        self._preprocessor = handler.preprocessor
        self._created = datetime.now(UTC).replace(microsecond=0)

    def add_to(self, app: FastAPI) -> None:
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.complete)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{model:path}")(self.model)
        app.post("/tokenize")(self.tokenize)
        app.post("/detokenize")(self.detokenize)

    async def chat(self, request: Request) -> Response:
        """Answers a conversation, whole or as server-sent events."""
        return await self._handler.generate(request, ChatBody, ChatBuilder)

    async def complete(self, request: Request) -> Response:
        """Continues one prompt or several, whole or as server-sent events."""
        return await self._handler.generate(request, CompletionBody, CompletionBuilder)

    async def models(self, request: Request) -> Json:
        length, names = (await self._handler.limits()).max_length, self._preprocessor.models.names
        listing = {"object": "list", "data": [self._card(request, name, length) for name in names]}
        if speaks_anthropic(request.scope):
            return listing | {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return listing

    async def model(self, request: Request, model: str) -> Json:
        if not model:  # /v1/models/, which clients send as often as not
            return await self.models(request)
        self._preprocessor.find_model(model)
        return self._card(request, model, (await self._handler.limits()).max_length)

    def _card(self, request: Request, model: str, length: int) -> Json:
        if speaks_anthropic(request.scope):
            names = {"id": model, "type": "model", "display_name": model, "lifecycle": "active"}
            return names | {"created_at": self._created.isoformat(), "max_input_tokens": length}
        names = {"id": model, "object": "model", "owned_by": "tandem"}
        if adapter := (models := self._preprocessor.models).table.by_name.get(model):
            names |= {"root": adapter.location.source, "parent": models.own_names[0]}
        return names | {"created": int(self._created.timestamp()), "max_model_len": length}

    async def tokenize(self, request: Request) -> Response:
        """Gives the token ids of a prompt, or of messages in the chat template."""
        limits, formatter = await self._handler.limits(), self._preprocessor.formatter

        def describe(body: TokenizeBody, tokens: list[int]) -> Json:
            names = list(map(formatter.token_string, tokens)) if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": limits.max_length}
            return sizes | {"tokens": tokens, "token_strs": names}

        return await self._handler.tokenize(request, TokenizeBody, describe)

    async def detokenize(self, request: Request) -> Response:
        """Gives the text of token ids, special ones included."""
        limits = await self._handler.limits()

        def work(body: DetokenizeBody) -> Response:
            return json_response({"prompt": self._preprocessor.detokenize(body.tokens, limits)})

        return await self._handler.async_preprocessor.process_body(request, DetokenizeBody, work)
