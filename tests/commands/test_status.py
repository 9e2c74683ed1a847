"""`tandem status` against scripted servers and a real cluster."""

import json
import socket

import pytest

from tandem.commands.remote_server import RemoteServer
from tests.commands.mock_server import mock_server, tandem
from tests.helpers.cluster_events import ACTORS, EVENTS, eventful_cluster
from tests.helpers.shared_cluster import KEY


def cluster_json(state, reason="busy"):
    """As the first release answers: with no events and no starting actors."""
    blocks = {"total": 100, "free": 70, "cached": 5, "used": 25}
    common = {"node": "n1", "running": 2, "waiting": 1, "blocks": blocks}
    actors = [
        {"id": "a", "role": "prefill", "state": "serving"} | common,
        {"id": "[bold]b", "role": "decode", "state": state} | common,
    ]
    decision = {"time": 1.7e9, "kind": "drain", "actor": "b", "reason": reason}
    return json.dumps({"actors": actors, "decisions": [decision]})


def test_a_real_cluster_is_listed_only_with_its_key(shared_server, capsys, monkeypatch):
    assert "refused the API key" in tandem("status", shared_server.url, "--api-key", "wrong")
    monkeypatch.setenv("TANDEM_API_KEY", KEY)
    assert tandem("status", f"127.0.0.1:{shared_server.port}/v1/") == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert all([a["id"], a["role"], a["state"]] in rows for a in shared_server.actors())
    assert tandem("status", shared_server.url, "--json") == 0
    assert len(json.loads(capsys.readouterr().out)["actors"]) == len(shared_server.actors())


def test_totals_add_up_and_the_servers_text_stays_text(capsys):
    with mock_server(lambda *_: (200, cluster_json("serving", "[/red]\x1b[2J:smile:"))) as url:
        assert tandem("status", url) == 0
    out = " ".join(capsys.readouterr().out.split())
    assert "[bold]b decode serving n1 2 1 25 (25%) 5 70 total 4 2 50 (25%) 10 140" in out
    assert out.endswith(r"drain b [/red]\x1b[2J:smile:")


def test_events_and_decisions_are_one_list_and_lost_actors_keep_a_row(capsys):
    with mock_server(lambda *_: (200, json.dumps(eventful_cluster()))) as url:
        assert tandem("status", url) == 0
    summary, actors, events = capsys.readouterr().out.split("\n\n")
    assert summary.endswith("0 prefill and 2 decode serving, 1 starting, 2 dead, 1 failed")
    *rows, total = (line.split() for line in actors.splitlines()[1:])
    assert sorted(tuple(row[:3]) for row in rows) == sorted(ACTORS)
    assert total[:3] == ["total", "4", "2"]
    assert [" ".join(line.split()[3:]) for line in events.splitlines()[2:]] == EVENTS


@pytest.mark.parametrize(
    ("status", "text", "message"),
    [
        (200, cluster_json("draining"), "has no serving decode actor"),
        (200, json.dumps(eventful_cluster() | {"state": "shutting_down"}), "is shutting down"),
        (200, "<html>", "is not a Tandem server"),
        (404, "{}", "is not a Tandem server"),
        (503, '{"error": {"message": "a\\nb"}}', "is not serving (HTTP 503: a b)"),
    ],
    ids=["no decode", "shutting down", "a page", "no route", "down"],
)
def test_a_server_that_cannot_serve_is_an_error(status, text, message):
    with mock_server(lambda *_: (status, text)) as url:
        assert message in tandem("status", url)


def test_a_refused_connection_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        assert "(Connection refused)" in tandem(
            "status", f"127.0.0.1:{not_listening.getsockname()[1]}"
        )


@pytest.mark.parametrize(
    ("url", "api"),
    [
        ("host:1/", "http://host:1/v1"),
        ("https://host/a/v1/chat/completions", "https://host/a/v1"),
        ("http://[::1]:2/v1beta/openai/", "http://[::1]:2/v1beta/openai"),
    ],
)
def test_each_form_of_url_leads_to_the_api_root(url, api):
    assert RemoteServer.at(url, None).api == api
