"""Where a file may come from."""

import asyncio
import base64
import os
import time
from urllib.parse import quote

import pytest

from tandem.core.config import ServeConfig
from tandem.core.errors import RequestError, TandemError
from tandem.media import connector
from tandem.media.urls import downloads
from tandem.text.chat.messages import Message, attachments
from tests.media.conftest import InputPipeline
from tests.media.media_server import MediaServer, drip, flood, headers_only, stall
from tests.media.sample_media import data_url, encode_image, image, photo, user

PHOTO = photo(56, 56)
PNG = encode_image(PHOTO)
SIGNED = "/a%2Fb%7E.png?key=1%2F2%3A3~&mac=x%2By%3D"


def read(pipeline, *urls):
    """For each URL, whether it decodes to PHOTO."""
    message = user(*map(image, urls))
    media_context = asyncio.run(
        pipeline.input_processor.media.download(attachments([Message(**message)]))
    )
    return [
        p.pixels == PHOTO.tobytes() for p in pipeline(message, media_context=media_context).pictures
    ]


@pytest.fixture(scope="module")
def shared_host():
    answers = {"/a.png": PNG, SIGNED: PNG, "/caf%C3%A9%20b.png": PNG, "/loop": "/loop"}
    answers |= {"/stall": stall, "/drip": drip, "/flood": flood}
    with MediaServer(answers | {"/huge": headers_only(1 << 40), "/cut": headers_only(100)}) as host:
        yield host


@pytest.fixture
def host(shared_host):
    shared_host.requested_paths.clear()
    return shared_host


@pytest.fixture
def online(ernie_folder):
    return InputPipeline(ernie_folder, allowed_media_domains="127.0.0.1")


def test_a_data_url_is_read_however_it_was_encoded(ernie):
    plain = base64.b64encode(PNG + b"\0" * (1 - len(PNG) % 3 + 3))
    assert {*b"+/="} <= {*plain}
    payloads = [plain.decode(), plain.decode().rstrip("="), quote(plain, safe="")]
    payloads += [base64.urlsafe_b64encode(PNG).decode(), base64.encodebytes(PNG).decode()]
    urls = [f"data:image/jpeg;base64,{payload}" for payload in payloads]
    urls += [
        f" DATA:image/png;name=a.png;BASE64, {payloads[0]}\r\n",
        data_url(PNG + bytes(1 << 20)),
    ]
    assert read(ernie, *urls) == [True] * 7


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "needs a data, http, https or file URL"),
        ("photo.png", "needs a data, http, https or file URL; got 'photo.png'"),
        ("ftp://127.0.0.1/a.png", "needs a data, http, https or file URL"),
        ("data:image/png,abc", "of the form data:TYPE;base64,DATA"),
        ("data:image/png;base64,{image}", "not valid base64"),
        ("data:image/png;base64,é\ud800", "not valid base64"),
        ("http://", "no http or https URL with a host"),
        ("http://[", "URL that is not valid"),
        ("http://127.0.0.1:port/", "URL that is not valid"),
        ("file:///a.png", "needs --allowed-local-media-path"),
    ],
)
def test_a_bad_url_is_refused_with_a_reason(ernie, url, message):
    with pytest.raises(RequestError, match=message):
        read(ernie, url)


def test_the_files_of_a_request_share_one_cap(ernie_folder, host, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PNG)
    pipeline = InputPipeline(
        ernie_folder, allowed_media_domains="127.0.0.1", allowed_local_media_path=tmp_path
    )
    urls = [data_url(PNG), (tmp_path / "a.png").as_uri(), f"{host.url}/a.png"]
    monkeypatch.setattr(connector, "MAX_FILE_BYTES", 3 * len(PNG))
    assert read(pipeline, *urls) == [True] * 3
    for url in urls:
        with pytest.raises(RequestError, match=r"content\[3\] is too large"):
            read(pipeline, *urls, url)


def test_each_url_is_requested_once_and_unchanged(online, host):
    host.answers |= {"/moved": f"{host.url}/again", "/again": SIGNED}
    urls = [f"{host.url}{path}" for path in ("/a.png", "/a.png", "/moved", SIGNED, "/café b.png")]
    assert read(online, *urls) == [True] * 5
    assert sorted(host.requested_paths) == sorted(
        ["/a.png", "/moved", "/again", SIGNED, SIGNED, "/caf%C3%A9%20b.png"]
    )


def test_no_host_is_asked_unless_all_are_allowed(ernie, online, host):
    """The test's server has a second name, localhost, which is not allowed."""
    with pytest.raises(RequestError, match=r"host '127.0.0.1', which is not in --allowed-media"):
        read(ernie, f"{host.url}/a.png")
    for name in ("localhost", "127.0.0.1@localhost", "127.0.0.1:80@LOCALHOST"):
        with pytest.raises(RequestError, match=r"content\[1\] is at the host 'localhost'"):
            read(online, f"{host.url}/a.png", f"http://{name}:{host.server_port}/a.png")
    assert host.requested_paths == []


def test_each_redirect_is_checked(online, host, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    other = f"//localhost:{host.server_port}/a.png"
    for target in (f"http:{other}", other, (tmp_path / "a.png").as_uri(), data_url(PNG)):
        host.answers |= {"/first": "/second", "/second": target}
        with pytest.raises(RequestError, match="redirects to "):
            read(online, f"{host.url}/first")
    assert host.requested_paths == ["/first", "/second"] * 4


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "its host answered 404"),
        ("/cut", "could not be fetched"),
        ("/loop", "redirects more than 5 times"),
        ("/huge", "may have 64 MiB in all"),
        ("/flood", "may have 64 MiB in all"),
    ],
)
def test_a_bad_answer_ends_all_downloads_at_once(online, host, path, message):
    began = time.monotonic()
    with pytest.raises(RequestError, match=message):
        read(online, f"{host.url}/stall", f"{host.url}{path}")
    assert time.monotonic() - began < downloads.DEADLINE_SECONDS


@pytest.mark.parametrize("path", ["/stall", "/drip"])
def test_a_slow_host_meets_the_deadline(online, host, monkeypatch, path):
    monkeypatch.setattr(downloads, "DEADLINE_SECONDS", 0.2)
    with pytest.raises(RequestError, match=r"did not arrive within 0\.2 s"):
        read(online, f"{host.url}{path}")


def test_only_files_under_the_allowed_folder_are_read(ernie_folder, tmp_path):
    root, beside = tmp_path / "open", tmp_path / "open-not"
    for path in (root / "sub/é b.png", beside / "a.png"):
        path.parent.mkdir(parents=True)
        path.write_bytes(PNG)
    (root / "near.png").symlink_to("sub/é b.png")
    (root / "far.png").symlink_to(beside / "a.png")
    (root / "link").symlink_to(beside)
    (tmp_path / "alias").symlink_to(root)
    os.mkfifo(root / "pipe")
    pipeline = InputPipeline(ernie_folder, allowed_local_media_path=tmp_path / "alias")

    inside = ("sub/é b.png", quote("sub/é b.png"), "near.png", "sub/../near.png")
    assert read(pipeline, *(f"file://{root}/{name}" for name in inside)) == [True] * 4
    outside = ("far.png", "link/a.png", "../open-not/a.png", "%2E%2E/open-not/a.png", "../none")
    for url in (*(f"file://{root}/{name}" for name in outside), f"file://{beside}/a.png"):
        with pytest.raises(RequestError, match="is not under --allowed-local-media-path"):
            read(pipeline, url)
    for name in ("pipe", "sub", "missing.png", "a%00"):
        with pytest.raises(RequestError, match=r"not a regular file|cannot be read"):
            read(pipeline, f"file://{root}/{name}")


def test_a_link_that_appears_after_the_check_is_not_followed(ernie_folder, tmp_path, monkeypatch):
    (tmp_path / "a.png").write_bytes(PNG)
    (root := tmp_path / "open").mkdir()
    (root / "link").symlink_to(tmp_path)
    pipeline = InputPipeline(ernie_folder, allowed_local_media_path=root)
    monkeypatch.setattr(os.path, "realpath", str)
    with pytest.raises(RequestError, match="cannot be read"):
        read(pipeline, f"file://{root}/link/a.png")


def test_the_flags_take_their_usual_spellings():
    def config(**settings):
        return ServeConfig.checked(model="any", **settings)

    for hosts in ("A.example, [::1]", "a.example ::1", ["a.example", "::1"]):
        assert config(allowed_media_domains=hosts).media_hosts == {"a.example", "::1"}
    assert config().media_hosts == config(allowed_media_domains=None).media_hosts == set()
    for counts in ("image=2", '{"image": 2}', {"image": 2}):
        assert config(limit_mm_per_prompt=counts).media_counts == {"image": 2, "video": 4}
    for hosts in ("*", "https://a.example", "a.example:80"):
        with pytest.raises(TandemError, match="host names, with no scheme"):
            config(allowed_media_domains=hosts)
    with pytest.raises(TandemError, match="must be like image=8"):
        config(limit_mm_per_prompt="audio=1")
    with pytest.raises(TandemError, match="must name a folder"):
        config(allowed_local_media_path="")
