"""The routes of vLLM for work that Tandem does not do. Each says so, where a 404 would look like a
wrong address."""

from functools import partial
from typing import NoReturn

from fastapi import FastAPI, HTTPException, Request

_PATHS = {
    "embeddings": ("/v1/embeddings", "/v2/embed", "/pooling"),
    "reranking": ("/rerank", "/v1/rerank", "/v2/rerank"),
    "scoring": ("/score", "/v1/score", "/generative_scoring"),
    "classification": ("/classify",),
    "audio": ("/v1/audio/transcriptions", "/v1/audio/translations"),
}


def add_unsupported_routes(app: FastAPI) -> None:
    for subject, paths in _PATHS.items():
        for path in paths:
            app.add_route(path, partial(_refuse, subject), ["POST"], path, include_in_schema=False)


async def _refuse(subject: str, _: Request) -> NoReturn:
    message = f"Tandem does not support {subject}; keep another server for this route"
    raise HTTPException(501, message, {"x-should-retry": "false"})  # OpenAI's clients obey it
