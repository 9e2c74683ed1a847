"""A browser tab on the live page, and the answers that tests put in the server's place."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script></p><i>&amp; é"

_LAYOUT_FAULTS = """() => {
    const faults = [], lines = [], name = (e) => e.outerHTML.slice(0, 60);
    const leaves = (a, b) => a.left < b.left - 1 || a.right > b.right + 1;
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const parent = texts.currentNode.parentElement, range = new Range();
        if (!parent.checkVisibility()) continue;
        range.selectNode(texts.currentNode);
        const cut = getComputedStyle(parent).textOverflow === "ellipsis";
        const view = parent.closest(".scroll, .attachment-error")?.getBoundingClientRect();
        for (const box of cut ? [parent.getBoundingClientRect()] : range.getClientRects()) {
            const isInView = !view || (box.top >= view.top && box.bottom <= view.bottom);
            if (isInView) lines.push({ parent, box });
        }
    }
    for (const [index, { parent, box: a }] of lines.entries()) {
        const cell = parent.closest("td, th, .card, body");
        if (leaves(a, cell.getBoundingClientRect())) faults.push(`${name(parent)} overflows`);
        for (const { parent: other, box: b } of lines.slice(0, index)) {
            const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
            const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
            if (across > 0 && down > 2 && parent !== other && parent.closest("td, th, li, svg")) {
                faults.push(`${name(parent)} overlaps ${name(other)}`);
            }
        }
    }
    for (const e of document.querySelectorAll("html, .card, .scroll")) {
        const isTooTall = e.matches(".card") && e.scrollHeight > e.clientHeight;
        if (isTooTall || e.scrollWidth > e.clientWidth) faults.push(`${name(e)} is too small`);
    }
    return faults;
}"""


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

    def attach(self, **files):
        self.page.locator("[name=files]").set_input_files(
            [{"name": f"{n}.png", "mimeType": "image/png", "buffer": b} for n, b in files.items()]
        )

    def resize(self, width, height=800):
        self.page.set_viewport_size({"width": width, "height": height})
        self.wait_for_layout()

    def wait_for_layout(self):
        for _ in range(2):  # scroll events and resize observers run as a frame is drawn
            self.page.evaluate("new Promise(requestAnimationFrame)")

    def layout_faults(self):
        self.wait_for_layout()
        return self.page.evaluate(_LAYOUT_FAULTS)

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


def sse(*chunks, end="data: [DONE]\n\n"):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + end


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def actor(name, **fields):
    blocks = {"total": 200, "used": 100, "cached": 50, "free": 50}
    usual = {"role": "decode", "state": "serving", "node": "10.0.0.1", "pid": 1, "blocks": blocks}
    return {"id": name, "running": 2, "waiting": 1} | usual | fields
