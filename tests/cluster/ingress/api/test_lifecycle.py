"""Requests that arrive during an update, on real HTTP servers for the old and the new version."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

from tandem.cluster.ingress.api.lifecycle import LifecycleMiddleware
from tandem.cluster.ingress.request_gate import RequestGate
from tandem.cluster.ray_settings import free_port
from tandem.core.config import ServeConfig


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def version(name, streams):
    app = FastAPI()

    @app.api_route("/v1/echo", methods=["GET", "POST"], status_code=201)
    async def echo(request: Request):
        seen = request.headers["authorization"], request.url.query, (await request.body()).decode()
        return [name, *seen]

    @app.post("/v1/endless")
    async def endless():
        async def pieces():
            streams.append(name)
            try:
                while True:
                    yield b"token\n"
                    await asyncio.sleep(0.01)
            finally:
                streams.remove(name)

        return StreamingResponse(pieces())

    return app


@asynccontextmanager
async def serving(app, port):
    server = uvicorn.Server(uvicorn.Config(app, port=port, log_level="error", lifespan="off"))
    running = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    try:
        yield
    finally:
        server.should_exit = True
        await running


@asynccontextmanager
async def two_versions(phase, **settings):
    """Yields a client of the old version, its gate, and who is streaming."""
    gate, streams, config = RequestGate(), [], ServeConfig(model="-", port=free_port(), **settings)
    gate.set_phase(phase)
    old = LifecycleMiddleware(version("old", streams), config, gate)
    async with (
        serving(version("new", streams), config.port),
        serving(old, port := free_port()),
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers={"authorization": "k"}) as client,
    ):
        yield client, gate, streams


async def echo(client, method="POST", body="é"):
    async with client.request(method, "/v1/echo?a=1&a=2", data=body) as response:
        return response.status, await response.json()


def test_a_request_waits_out_a_pause_and_is_answered_by_whichever_version_serves_then():
    async def scenario(phase):
        async with two_versions("paused") as (client, gate, _):
            waiting = asyncio.create_task(echo(client))
            await until(lambda: gate.held == 1)
            assert (await echo(client, "GET", None))[1][0] == "old" and not gate.unanswered
            gate.set_phase(phase)
            answer = await waiting
            await until(lambda: not (gate.held or gate.unanswered or gate.responses))
            return answer

    assert asyncio.run(scenario("serving")) == (201, ["old", "k", "a=1&a=2", "é"])
    assert asyncio.run(scenario("replaced")) == (201, ["new", "k", "a=1&a=2", "é"])
    status, body = asyncio.run(scenario("shutting_down"))
    assert (status, body["error"]["code"]) == (503, "shutting_down")


def test_waiting_requests_are_limited_in_number_and_in_memory():
    async def scenario():
        limits = {"max_num_queued_reqs": 2, "max_body_memory": 1}
        async with two_versions("paused", **limits) as (client, gate, _):
            waiting = [asyncio.create_task(echo(client, body="x" * 900_000))]
            await until(lambda: gate.held == 1)
            status, body = await echo(client, body="x" * 400_000)
            assert status == 429 and "--max-body-memory" in body["error"]["message"]
            waiting.append(asyncio.create_task(echo(client)))
            await until(lambda: gate.held == 2)
            status, body = await echo(client)
            assert status == 429 and "--max-num-queued-reqs" in body["error"]["message"]
            gate.set_phase("serving")
            assert [status for status, _ in await asyncio.gather(*waiting)] == [201, 201]

    asyncio.run(scenario())


def test_a_forwarded_stream_flows_at_once_and_ends_when_its_client_leaves():
    async def scenario():
        async with two_versions("replaced") as (client, gate, streams):
            assert await echo(client, "GET", None) == (201, ["new", "k", "a=1&a=2", ""])
            response = await client.post("/v1/endless")
            assert await response.content.readline() == b"token\n" and streams == ["new"]
            response.close()
            await until(lambda: not streams and not gate.responses)

    asyncio.run(scenario())
