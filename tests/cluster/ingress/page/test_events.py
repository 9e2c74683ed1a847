"""Deaths, starts and other events on the live page."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.cluster.server import eventually
from tests.commands.mock_server import tandem
from tests.helpers.cluster_events import ACTORS, EVENTS, eventful_cluster


def rows(tab):
    return set(zip(*(tab.texts(f"td.{name}") for name in ("id", "role", "state")), strict=True))


def listed_events(tab):
    columns = (tab.texts(f"li .{name}") for name in ("kind", "id", "message"))
    return [" ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]


def test_events_and_decisions_are_one_list_and_lost_actors_keep_a_row(tab):
    tab.mock_route("**/cluster", json=eventful_cluster())
    tab.open()
    assert rows(tab) == ACTORS
    assert listed_events(tab) == EVENTS[::-1]
    assert tab.texts("#actors .summary") == [
        "0 prefill, 2 decode, 2 dead, 1 failed, 1 starting · 4 running, 2 waiting"
    ]
    tab.page.get_by_label("Every move and watermark").check()
    assert len(listed_events(tab)) == len(EVENTS) + 28
    tab.page.get_by_role("searchbox").fill("dead")
    assert tab.texts("td.id") == ["killed", "frozen"]


def test_the_models_name_follows_a_rolling_update(tab):
    tab.open()
    cluster = eventful_cluster()
    cluster["events"][-1]["kind"] = "update"
    tab.mock_route("**/cluster", json=cluster)
    tab.mock_route("**/v1/models", json={"data": [{"id": "new", "max_model_len": 8}]})
    tab.poll()
    assert tab.texts("#model") == ["new · 8-token context"]


def test_a_killed_actor_is_followed_on_the_page_and_in_the_status(tab, shared_server, capsys):
    def rows_now():
        tab.poll()
        return rows(tab)

    def status():
        with ThreadPoolExecutor() as other:  # Playwright has this thread's event loop
            run = other.submit(tandem, "status", shared_server.url, "--api-key", shared_server.key)
        assert run.result() == 0
        return " ".join(capsys.readouterr().out.split())

    tab.open()
    before = rows(tab)
    with closing(shared_server.stream([5, 6, 7], max_tokens=4000, n=16, seed=1)) as stream:
        next(stream)
        busy = eventually(lambda: [a for a in shared_server.actors("decode") if a["running"]], 30)
        dead = busy[0]["id"]
        os.kill(busy[0]["pid"], signal.SIGKILL)
        [(new, *_)] = eventually(lambda: [r for r in rows_now() - before if r[2] == "starting"], 60)
        assert f"{new} decode starting" in status()
    eventually(lambda: (new, "decode", "serving") in rows_now(), 180)
    assert (dead, "decode", "dead") in rows_now()
    on_page, printed = " ".join(listed_events(tab)), status()
    assert f"{dead} decode dead" in printed
    for event in (f"death {dead}", f"replay {dead}", f"start {new}", f"ready {new}"):
        assert (on_page.count(event), printed.count(event)) == (1, 1), event
