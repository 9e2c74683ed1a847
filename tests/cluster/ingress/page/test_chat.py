"""The live page's chat box."""

import base64

import pytest
from playwright.sync_api import expect

from tests.cluster.ingress.page.tab import CHAT, actor, delta, sse
from tests.cluster.server import eventually
from tests.media.sample_media import encode_image, photo

PNG = encode_image(photo(90, 60))
LEFT_OUT = "The model will not see this turn."


def distance_from_end(tab):
    tab.wait_for_layout()
    log = tab.page.get_by_role("log")
    return round(log.evaluate("e => e.scrollHeight - e.scrollTop - e.clientHeight"))


def open_with_slow_answers(tab):
    """Returns a function that sends a chunk. Playwright can mock only a whole response."""
    tab.open()
    tab.page.evaluate(
        """() => {
            const realFetch = fetch;
            window.fetch = async (url, options) => {
                if (options.method !== "POST") return realFetch(url, options);
                window.asked = JSON.parse(options.body).messages.map((m) => m.content);
                const start = (controller) => {
                    window.send = (text) => controller.enqueue(new TextEncoder().encode(text));
                    options.signal.onabort = () => controller.error(options.signal.reason);
                };
                return new Response(new ReadableStream({ start }));
            };
        }"""
    )
    return lambda **fields: tab.page.evaluate("text => send(text)", sse(delta(**fields), end=""))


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
    tab.mock_route(CHAT, body=sse(delta(content="Hi")))
    tab.send_message("Afresh")
    tab.expect(".content").to_have_text("Hi")
    assert tab.last_messages() == ["Afresh"]


def test_a_failed_turn_says_why_and_can_be_sent_again(tab):
    tab.open()
    tab.page.get_by_label("Max tokens").fill("5000")
    tab.send_message("Hello")
    tab.expect(".note.error").to_contain_text("4,096")
    tab.expect("textarea").to_have_value("Hello")
    tab.ignore_error("status of 400")

    tab.mock_route(CHAT, body=sse(delta(content="Cut o"), end=""))
    tab.page.keyboard.press("Enter")
    tab.expect(".note.error").to_have_text("Error: the connection to the server failed")
    assert tab.last_messages() == ["Hello"]


def test_images_are_chosen_pasted_or_dropped_and_stay_in_the_chat(tab):
    page, data = tab.page, PNG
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
    tab.mock_route(CHAT, body=sse(delta(content="Alike")))
    tab.send_message("Compare")
    tab.expect(".content").to_have_text("Alike")
    tab.expect("[name=send]").to_be_enabled()
    tab.expect(".sent-images img").to_have_attribute("alt", "dropped.png")
    tab.expect(".sent-images img").to_have_js_property("naturalWidth", 90)
    dispatch_file("paste", "alone.png")
    with page.expect_request(CHAT):
        page.keyboard.press("Enter")
    question = [part, part, {"type": "text", "text": "Compare"}]
    assert tab.last_messages() == [question, "Alike", [part]]


@pytest.mark.parametrize("width", [360, 1400])
def test_a_refused_image_has_its_error_in_view_and_is_not_attached_again(tab, width):
    tab.resize(width)
    tab.open()
    tab.attach(a=encode_image(photo(300, 400)), b=PNG)
    tab.send_message("Look\n" * 20)
    tab.expect(".note.error").to_contain_text("the model takes only text")
    tab.ignore_error("status of 400")
    assert distance_from_end(tab) == 0
    tab.expect(".note.error").to_be_in_viewport(ratio=0.99)
    assert tab.page.locator(".attachments img").count() == 0

    tab.page.get_by_label("Max tokens").fill("2")
    tab.page.keyboard.press("Enter")
    tab.expect(".note").to_contain_text("first after")
    assert tab.last_messages() == ["Look\n" * 20]


@pytest.mark.parametrize(("status", "field"), [(400, "max_tokens"), (429, None), (503, None)])
def test_images_are_attached_again_after_an_error_that_is_not_theirs(tab, status, field):
    tab.mock_route(CHAT, status=status, json={"error": {"message": "no", "param": field}})
    tab.resize(360)
    tab.open()
    tab.attach(**dict.fromkeys("abcdefghijkl", PNG))
    tab.send_message("Look")
    tab.expect(".note.error").to_have_text("Error: no")
    tab.ignore_error(f"status of {status}")
    expect(tab.page.locator(".attachments img")).to_have_count(12)
    assert distance_from_end(tab) == 0
    assert tab.layout_faults() == []


def test_each_file_that_is_no_image_is_named(tab):
    tab.open()
    tab.attach(damaged=PNG[:20], good=PNG, empty=b"")
    tab.expect(".attachment-error").to_contain_text("empty.png")
    assert tab.texts(".attachment-error p") == [
        f"{name}.png cannot be read as an image" for name in ("damaged", "empty")
    ]
    assert tab.page.locator(".attachments img").count() == 1


def test_the_chat_follows_through_any_change_of_size_until_the_reader_scrolls_up(tab):
    def show_actors(count):
        actors = [actor(f"actor-{n}") for n in range(count)]
        tab.mock_route("**/cluster", json={"actors": actors, "decisions": []})
        tab.poll()

    tab.resize(1400)
    send = open_with_slow_answers(tab)
    show_actors(12)
    tab.send_message("Go on")
    send(content="some words " * 500)
    changes = {
        "the table shrinks": lambda: show_actors(1),
        "the table grows": lambda: show_actors(12),
        "it is filtered": lambda: tab.page.get_by_role("searchbox").fill("actor-7"),
        "an image is attached": lambda: tab.attach(a=PNG),
        "the window narrows": lambda: tab.resize(360),
        "the window widens": lambda: tab.resize(1400),
    }
    for name, change in changes.items():
        change()
        assert distance_from_end(tab) == 0, name
        send(content="\nmore" * 5)
        assert distance_from_end(tab) == 0, name

    log = tab.page.get_by_role("log")
    log.evaluate("e => e.scrollTop = 100")
    send(content="\nmore" * 5)
    tab.page.get_by_role("searchbox").fill("")
    assert distance_from_end(tab) > 0
    assert log.evaluate("e => e.scrollTop") == 100
    log.evaluate("e => e.scrollTop = e.scrollHeight")
    send(content="\nmore" * 5)
    assert distance_from_end(tab) == 0


@pytest.mark.parametrize("so_far", [{}, {"reasoning_content": "Hm"}, {"content": "It is"}])
def test_a_stopped_turn_stays_in_the_conversation_or_says_that_it_does_not(tab, so_far):
    send = open_with_slow_answers(tab)
    tab.send_message("Why?")
    send(**so_far)
    tab.page.keyboard.press("Escape")
    tab.expect(".note").to_contain_text("Stopped")
    is_kept = "content" in so_far
    assert tab.texts(".left-out .notice") == ([] if is_kept else [LEFT_OUT])
    tab.expect("textarea").to_have_value("" if is_kept else "Why?")
    tab.send_message("And?")
    assert tab.page.evaluate("asked") == ["Why?", "It is"] * is_kept + ["And?"]


@pytest.mark.parametrize(
    "chunks",
    [
        [delta(reasoning_content="Hm"), {"choices": [], "usage": {"completion_tokens": 1}}],
        [delta(content="It is"), {"error": {"message": "lost"}}],
    ],
    ids=["no text", "an error"],
)
def test_any_other_turn_that_is_left_out_says_so(tab, chunks):
    tab.mock_route(CHAT, body=sse(*chunks))
    tab.open()
    tab.send_message("Why?")
    tab.expect("textarea").to_have_value("Why?")
    assert tab.texts(".left-out .notice") == [LEFT_OUT]


def test_clear_does_not_bring_the_question_back(tab):
    open_with_slow_answers(tab)
    tab.attach(a=PNG)
    tab.send_message("Why?")
    tab.expect("[name=stop]").to_be_enabled()
    tab.page.get_by_role("button", name="Clear").click()
    tab.expect("[name=send]").to_be_enabled()
    tab.expect("textarea").to_have_value("")
    assert tab.page.locator("#chat img, #chat .scroll *").count() == 0
