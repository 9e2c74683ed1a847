"""Swagger UI at /docs, in a browser that can reach no other host."""

import json

import pytest
from playwright.sync_api import expect

from tandem.cluster.ingress.api.openapi_schema import example_bodies
from tandem.text.renderer import Renderer
from tests.helpers.shared_cluster import ADMIN_KEY

# They would change the shared cluster's actors, and are sent without the admin key.
DISRUPTIVE = ("/sleep", "/cluster/actors/{actor}/drain", "/update_weights")
DISRUPTIVE += ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")


@pytest.fixture
def docs(tab, shared_server):
    page = tab.page.context.new_page()  # Swagger UI needs a clock that runs
    foreign = []

    def block(route):
        foreign.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(f"{shared_server.url}/"), block)
    page.goto(f"{shared_server.url}/docs")
    assert foreign == []
    yield page
    assert foreign == []


def execute(page, path):
    operation = page.locator(".opblock-post", has=page.locator(f'[data-path="{path}"]'))
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()
    if "{actor}" in path:
        operation.get_by_placeholder("actor").fill("any")
    with page.expect_response(lambda response: response.request.method == "POST") as sent:
        operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text(str(sent.value.status))
    operation.locator(".opblock-summary-control").click()
    return sent.value


def test_every_example_works_as_it_stands(docs, shared_server):
    paths = json.loads(shared_server.request("/openapi.json")[1])["paths"]
    administrative = [*DISRUPTIVE, "/wake_up", "/reset_prefix_cache"]
    for path in (path for path in paths if "post" in paths[path]):
        response = execute(docs, path)  # with the browser's login alone
        if path in administrative:
            assert "needs the key of --admin-api-key" in response.text()
        else:
            assert response.status == 200, response.text()

    docs.reload()
    docs.get_by_role("button", name="Authorize", exact=True).click()
    docs.locator(".modal-ux input").fill(ADMIN_KEY)
    docs.locator(".modal-ux .authorize").click()
    docs.locator(".modal-ux .btn-done").click()
    for path in administrative[len(DISRUPTIVE) :]:
        response = execute(docs, path)
        assert response.status == 200, response.text()


def test_the_example_for_a_model_with_no_tokenizer_has_token_ids(tiny_llama):
    renderer = Renderer(tiny_llama, 100, 100)
    assert renderer.tokenizer is None
    assert renderer.encode(example_bodies("m", renderer)["/v1/completions"]["prompt"])
