"""The live page in headless Chromium, against a cluster that has an API key."""

import base64
import json
import re
import shutil

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from tandem.cluster.ingress.page.routes import add_page
from tests.cluster.server import eventually
from tests.media.sample_media import encode_image, photo

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")

CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script></p><i>&amp; é"
POSITIVE = re.compile("[1-9]")


@pytest.fixture(scope="module")
def browser():
    flags = "gpu quic background-networking component-update sync"
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, args=[f"--disable-{flag}" for flag in flags.split()]
        )


class Tab:
    """A page whose clock stands still, so that it polls only when a test says so."""

    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.url, self.errors, self.requests = url, [], []
        page.on("console", lambda m: m.type == "error" and self.errors.append(m.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("request", lambda request: self.requests.append(request))
        page.add_init_script(
            """let now = Date.now(), wake;
            Date.now = () => now;
            window.setTimeout = (callback) => { wake = callback; };
            window.isAsleep = async () => {
                for (const began = performance.now(); !wake; ) {
                    if (performance.now() - began > 30000) throw new Error("no poll has ended");
                    await new Promise(requestAnimationFrame);
                }
            };
            window.poll = (ms) => { const go = wake; wake = null; now += ms; go(); };"""
        )

    def open(self):
        response = self.page.goto(self.url)
        self.page.evaluate("isAsleep()")
        return response

    def poll(self, seconds=1):
        self.page.evaluate("(ms) => { poll(ms); return isAsleep(); }", seconds * 1000)

    def mock_route(self, pattern, **response):
        self.page.route(pattern, lambda route: route.fulfill(**response))

    def send_message(self, text):
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def expect(self, selector):
        return expect(self.page.locator(selector).last)

    def last_messages(self):
        body = [r for r in self.requests if r.method == "POST"][-1].post_data_json
        return [message["content"] for message in body["messages"]]

    def ignore_error(self, error):
        """Chromium logs each failed request as an error, even one that a test expects."""
        self.errors = [text for text in self.errors if error not in text]


@pytest.fixture
def tab(browser, shared_server):
    with browser.new_context(
        http_credentials={"username": "", "password": shared_server.key}
    ) as context:
        context.set_default_timeout(60_000)
        tab = Tab(context, shared_server.url)
        yield tab
    assert tab.errors == []
    assert [r.url for r in tab.requests if not r.url.startswith(f"{shared_server.url}/")] == []
    shared_server.wait_until_idle(30)


def events(*chunks, end="data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def actor(name, **fields):
    blocks = {"total": 200, "used": 100, "cached": 50, "free": 50}
    usual = {"role": "decode", "state": "serving", "node": "10.0.0.1", "pid": 1, "blocks": blocks}
    return {"id": name, "running": 2, "waiting": 1} | usual | fields


def test_the_page_needs_the_key_and_is_not_part_of_the_api(shared_server):
    for path in ("/", "/static/main.js"):
        assert shared_server.request(path, key="")[0] == 401
        assert shared_server.request(path)[0] == 200
    assert shared_server.request("/static/routes.py")[0] == 404
    paths = json.loads(shared_server.request("/openapi.json")[1])["paths"]
    assert not [path for path in paths if path == "/" or path.startswith("/static")]


def test_a_chat_by_keyboard_gets_the_models_answer_and_updates_the_charts(tab, shared_server):
    assert "default-src 'none'" in tab.open().headers["content-security-policy"]
    assert tab.texts("#status") == ["Live"]
    assert tab.texts("#model") == ["tiny · 4,096-token context"]
    assert tab.texts("td.id") == [entry["id"] for entry in shared_server.actors()]

    tab.page.get_by_label("Temperature").fill("0")
    tab.page.get_by_label("Max tokens").fill("24")
    tab.send_message(MARKUP)
    tab.expect(".note").to_contain_text("first after")

    def have_moved():
        tab.poll(0.01)
        return all(POSITIVE.search(text) for text in tab.texts(".figures b"))

    eventually(have_moved, 30)
    assert len(tab.texts(".figures b")) == 6
    reply = shared_server.client.chat.completions.create(
        model="tiny", messages=[{"role": "user", "content": MARKUP}], temperature=0, max_tokens=24
    )
    assert tab.texts(".question") == [MARKUP]
    assert tab.texts(".content") == [reply.choices[0].message.content]
    tab.expect(".note").to_contain_text(f"{reply.usage.completion_tokens} tokens")


def test_a_sleeping_server_is_shown_as_asleep(tab):
    tab.mock_route("**/cluster", json={"state": "asleep", "actors": [], "decisions": []})
    tab.open()
    assert tab.texts("#status") == ["Asleep"]


def test_stop_and_clear_end_the_request_in_the_cluster(tab, shared_server):
    def endlessly(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True, "n": 16})

    tab.page.route(CHAT, endlessly)
    tab.open()
    for button in ("Stop", "Clear"):
        aborted = shared_server.metric("request_success_total", finished_reason="abort")
        tab.send_message("Go on")
        tab.expect(".content").not_to_be_empty()
        tab.page.get_by_role("button", name=button).press("Enter")
        tab.expect("[name=send]").to_be_enabled()
        tab.expect("textarea").to_be_focused()
        assert tab.texts(".note") == (["Stopped"] if button == "Stop" else [])
        eventually(
            lambda n=aborted: (
                shared_server.metric("request_success_total", finished_reason="abort") > n
            ),
            30,
        )
    assert len(tab.last_messages()) == 3
    tab.mock_route(CHAT, body=events(delta(content="Hi")))
    tab.send_message("Afresh")
    tab.expect(".content").to_have_text("Hi")
    assert tab.last_messages() == ["Afresh"]


def test_markup_from_the_model_and_the_cluster_stays_text(tab):
    decision = {"time": 1e9, "kind": MARKUP, "actor": MARKUP, "reason": MARKUP}
    cluster = {
        "actors": [actor(MARKUP, node=MARKUP)],
        "decisions": [decision | {"reason": "older"}, decision],
    }
    tab.mock_route("**/cluster", json=cluster)
    tab.mock_route("**/v1/models", json={"data": [{"id": MARKUP, "max_model_len": 8}]})
    pieces = delta(reasoning_content=MARKUP), delta(content=MARKUP[:9]), delta(content=MARKUP[9:])
    tab.mock_route(CHAT, body=events(*pieces, {"error": {"message": MARKUP}}))
    tab.open()
    tab.send_message(MARKUP)
    tab.expect(".note").to_have_text(f"Error: {MARKUP}")
    for selector in (".question", ".reasoning p", ".content", "td.id", "td.node"):
        assert tab.texts(selector) == [MARKUP]
    assert tab.texts(".reason") == [MARKUP, "older"]
    assert tab.texts("#model")[0].startswith(MARKUP)
    assert tab.page.locator("i, main img, body script").count() == 0


def test_a_failed_turn_says_why_and_can_be_sent_again(tab):
    tab.open()
    tab.page.get_by_label("Max tokens").fill("5000")
    tab.send_message("Hello")
    tab.expect(".note.error").to_contain_text("4,096")
    tab.expect("textarea").to_have_value("Hello")
    tab.ignore_error("status of 400")

    tab.mock_route(CHAT, body=events(delta(content="Cut o"), end=""))
    tab.page.keyboard.press("Enter")
    tab.expect(".note.error").to_have_text("Error: the connection to the server failed")
    assert tab.last_messages() == ["Hello"]


def test_images_are_chosen_pasted_or_dropped_and_stay_in_the_chat(tab):
    page, data = tab.page, encode_image(photo(90, 60))
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    part = {"type": "image_url", "image_url": {"url": url}}

    def dispatch_file(kind, name, media_type="image/png"):
        page.get_by_label("Message").evaluate(
            """(target, [kind, name, type, bytes]) => {
                const data = new DataTransfer();
                data.items.add(new File([new Uint8Array(bytes)], name, { type }));
                const Kind = kind === "paste" ? ClipboardEvent : DragEvent;
                const fields = { clipboardData: data, dataTransfer: data, bubbles: true };
                target.dispatchEvent(new Kind(kind, fields));
            }""",
            [kind, name, media_type, list(data)],
        )

    tab.open()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").press("Enter")
    chooser.value.set_files({"name": "chosen.png", "mimeType": "image/png", "buffer": data})
    dispatch_file("paste", "pasted.png")
    dispatch_file("drop", "dropped.png")
    dispatch_file("drop", "notes.txt", "text/plain")
    tab.expect(".attachment-error").to_have_text("notes.txt is not a JPEG, PNG, WebP or GIF file")
    page.get_by_role("button", name="Remove pasted.png").press("Enter")
    tab.send_message("Compare")
    tab.expect(".answer .error").to_contain_text("the model takes only text")
    tab.ignore_error("status of 400")
    expect(page.locator(".attachments img")).to_have_count(2)

    tab.mock_route(CHAT, body=events(delta(content="Alike")))
    page.keyboard.press("Enter")
    tab.expect(".content").to_have_text("Alike")
    tab.expect("[name=send]").to_be_enabled()
    tab.expect(".sent-images img").to_have_attribute("alt", "dropped.png")
    tab.expect(".sent-images img").to_have_js_property("naturalWidth", 90)
    dispatch_file("paste", "alone.png")
    with page.expect_request(CHAT):
        page.keyboard.press("Enter")
    question = [part, part, {"type": "text", "text": "Compare"}]
    assert tab.last_messages() == [question, "Alike", [part]]


def test_figures_follow_the_prefix_sum_over_series_and_survive_a_reset(tab, shared_server):
    def scrape(count, seconds=2):
        lines = [f"tandem:generation_tokens_total {count * 1000}"]
        for labels in ('model_name="a} b"', 'model_name="c"'):
            lines.append(f"vllm:generation_tokens_total{{{labels}}} {count * 30:e}")
            for edge, share in (("0.1", 0), ("0.5", 0.8), ("1.0", 1), ("+Inf", 1)):
                name = "vllm:time_to_first_token_seconds_bucket"
                lines.append(f'{name}{{le="{edge}",{labels}}} {count * 10 * share}')
        tab.mock_route("**/metrics", body="\n".join(lines))
        tab.poll(seconds)
        return tab.texts("#output b, #first-token b")

    tab.open()  # only the real page makes the browser ask for the key
    add_page(app := FastAPI(), "vllm")
    tab.mock_route(
        f"{shared_server.url}/", body=TestClient(app).get("/").text, content_type="text/html"
    )
    tab.open()
    scrape(100, seconds=3600)
    assert scrape(102) == ["60", "350 ms", "875 ms"]
    assert scrape(102) == ["30", "350 ms", "875 ms"]
    assert not POSITIVE.search("".join(scrape(1)))
    assert scrape(2) == ["30", "350 ms", "875 ms"]
    assert scrape(2, seconds=20)[0] == "0"
    line = tab.page.locator("#output path").get_attribute("d")
    assert re.sub("[^ML]", "", line) == "MLML"
    assert tab.texts("#output text")[:3] == ["0", "30", "60"]


def test_an_outage_is_shown_and_the_page_recovers(tab):
    tab.open()
    tab.page.context.set_offline(True)
    tab.poll()
    assert tab.texts("#status") == ["Unreachable"]
    expect(tab.page.get_by_role("alert")).to_contain_text("The server does not answer")

    tab.page.context.set_offline(False)
    tab.mock_route("**/cluster", json={"actors": [], "decisions": []})
    tab.poll()
    assert tab.texts("#status") == ["Not serving"]

    tab.page.unroute("**/cluster")
    tab.poll()
    assert tab.texts("#status") == ["Live"]
    tab.expect("#problem").to_be_hidden()
    tab.ignore_error("ERR_INTERNET_DISCONNECTED")


def test_hundreds_of_actors_fit_a_phone_and_can_be_filtered(tab):
    actors = [
        actor(f"actor-{n:08}", state="serving" if n % 250 else "draining") for n in range(500)
    ]
    tab.mock_route("**/cluster", json={"actors": actors, "decisions": []})
    tab.page.set_viewport_size({"width": 360, "height": 700})
    tab.open()
    assert len(tab.texts("td.id")) == 500
    assert tab.texts("#actors .summary") == ["0 prefill, 500 decode · 1,000 running, 500 waiting"]
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 360
    assert tab.page.locator("#actors .scroll").evaluate("e => e.scrollWidth - e.clientWidth") == 0
    assert tab.page.locator("#actors").bounding_box()["height"] < 700
    bar, used, cached = (
        tab.page.locator(part).first.bounding_box()["width"]
        for part in (".bar", ".bar .used", ".bar .cached")
    )
    assert (used / bar, cached / bar) == pytest.approx((0.5, 0.25), abs=0.01)

    tab.page.get_by_role("searchbox").fill("Draining")
    assert tab.texts("td.id") == ["actor-00000000", "actor-00000250"]
    tab.mock_route("**/cluster", json={"actors": actors[1:], "decisions": []})
    tab.poll()
    assert tab.texts("td.id") == ["actor-00000250"]
