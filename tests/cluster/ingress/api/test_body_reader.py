"""Deadlines and the memory budget of bodies that are still arriving."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from fastapi import HTTPException, Request
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import ClientDisconnect

from tandem.cluster.common.errors import Overloaded
from tandem.cluster.ingress.api import body_reader
from tandem.cluster.ingress.api.body_reader import BodyReader

KIB, MIB = 1 << 10, 1 << 20


class Upload:
    """Its task's result is the body's length, or the status of its refusal."""

    def __init__(self, reader):
        self.messages, self.sent = asyncio.Queue(), 0
        self.task = asyncio.create_task(self._read(reader))

    async def _read(self, reader):
        try:
            async with reader.reading(self.request()) as data:
                return len(data)
        except Overloaded:
            return "429"
        except HTTPException as error:
            return str(error.status_code)
        except ClientDisconnect:
            return "gone"

    def request(self):
        return Request({"type": "http", "headers": []}, self.messages.get)

    async def send(self, size, more=True):
        self.sent += size
        self.messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": more})
        for _ in range(4):
            await asyncio.sleep(0)
        return self


def whole(size):
    async def receive():
        return {"type": "http.request", "body": bytes(size)}

    return Request({"type": "http", "headers": []}, receive)


@pytest.mark.parametrize(
    ("first", "each", "outcome"), [(0, 1024, 20 * 1024), (0, 10, "408"), (MIB, 0, "408")]
)
def test_a_steady_upload_has_time_but_a_trickle_or_a_pause_has_not(
    first, each, outcome, monkeypatch
):
    async def run():
        upload = await Upload(BodyReader(MIB)).send(first)
        for _ in range(20):
            await asyncio.sleep(0.1)
            await upload.send(each)
        return await (await upload.send(0, more=False)).task

    monkeypatch.setattr(body_reader, "MAX_PAUSE_SECONDS", 1)
    assert asyncio.run(run()) == outcome


def test_a_stalled_upload_makes_way_for_a_new_one():
    async def run():
        reader = BodyReader(4 * MIB)
        small, large = [await Upload(reader).send(size) for size in (100, 4 * MIB)]
        await (new := Upload(reader)).send(MIB, more=False)
        await small.send(1, more=False)
        return [await upload.task for upload in (small, large, new)]

    assert asyncio.run(run()) == [101, "429", MIB]


def test_whole_bodies_count_until_they_are_parsed_and_a_small_one_still_has_room():
    async def run():
        reader = BodyReader(MIB)
        async with AsyncExitStack() as held:
            await held.enter_async_context(reader.reading(whole(2 * MIB)))  # it is alone
            during = [await Upload(reader).send(size, more=False) for size in (32 * KIB, MIB)]
        after = await Upload(reader).send(MIB, more=False)
        return [await upload.task for upload in (*during, after)]

    assert asyncio.run(run()) == [32 * KIB, "429", MIB]


def test_past_the_number_of_uploads_the_oldest_is_refused(monkeypatch):
    async def run():
        reader = BodyReader(MIB)
        uploads = [await Upload(reader).send(1) for _ in range(5)]
        return [await (await upload.send(1, more=False)).task for upload in uploads]

    monkeypatch.setattr(body_reader, "MAX_UPLOADS", 3)
    assert asyncio.run(run()) == ["429", "429", 2, 2, 2]


ACTIONS = st.sampled_from([1, 40 * KIB, 300 * KIB, 900 * KIB, "end", "leave", "cancel"])


@given(st.lists(st.tuples(st.integers(0, 5), ACTIONS), max_size=40))
def test_any_uploads_stay_within_the_budget_and_give_it_all_back(steps):
    async def run():
        reader = BodyReader(MIB)
        uploads = [await Upload(reader).send(0) for _ in range(6)]
        for index, action in steps:
            upload = uploads[index]
            if action == "leave":
                upload.messages.put_nowait({"type": "http.disconnect"})
            elif action == "cancel":
                upload.task.cancel()
            await upload.send(action if isinstance(action, int) else 0, more=action != "end")
            if upload.task.done():
                assert upload.task.cancelled() or upload.task.result() in (
                    upload.sent,
                    "429",
                    "gone",
                )
                uploads[index] = await Upload(reader).send(0)
            for refused in [each for each in uploads if each.task.done()]:
                assert refused.task.result() == "429"
                uploads[uploads.index(refused)] = await Upload(reader).send(0)
            counted = [each.sent - 32 * KIB for each in uploads if each.sent > 32 * KIB]
            assert len(counted) <= 1 or sum(counted) <= MIB
        for upload in uploads:
            await upload.send(0, more=False)
        half = MIB // 2 + 32 * KIB
        async with reader.reading(whole(half)), reader.reading(whole(half)):
            pass

    asyncio.run(run())
