"""What the Python proxy hands on to Serve."""

import asyncio

import httpx
import pytest
from starlette.responses import JSONResponse

from tandem.cluster.ingress.api.proxy_bodies import ProxyBodies


async def first_piece(scope, receive, send):
    await JSONResponse(len((await receive())["body"]))(scope, receive, send)


def post(path, mib):
    async def pieces():
        for _ in range(mib):
            yield bytes(1 << 20)

    async def run():
        transport = httpx.ASGITransport(ProxyBodies(first_piece, 1 << 20))
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post(f"http://127.0.0.1{path}", content=pieces())

    return asyncio.run(run())


@pytest.mark.parametrize(("path", "mib"), [("/v1/chat/completions", 20), ("/another/app", 1)])
def test_our_bodies_go_on_whole_even_with_media_and_others_as_they_come(path, mib):
    assert post(path, 20).json() == mib << 20


def test_a_body_past_every_limit_ends_in_the_proxy():
    response = post("/v1/completions", 105)
    assert response.status_code == 413
    assert response.json()["error"]["message"] == "the body is larger than 104 MiB"
