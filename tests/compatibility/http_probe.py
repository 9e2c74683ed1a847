"""Starts a server from a recorded release's files, and describes a server over HTTP alone."""

import json

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.cluster.server import Server, eventually

PAGES = ("/", "/docs", "/openapi.json")  # the schema does not list them
REMOTE_PROMPT = list(range(100, 30, -1))  # long enough to go to a prefill actor


def serve_recorded(folder, flags="", variables=None):
    """`tandem serve` with the settings file, the model and the head in a release's folder."""
    server = Server("model", f"--config runnable.yaml {flags}", variables, cwd=folder)
    server.model = yaml.safe_load((folder / "runnable.yaml").read_text())["served-model-name"]
    return server


def describe_routes(server):
    document = json.loads(server.request("/openapi.json")[1])
    routes = {f"GET {path}": {} for path in PAGES if server.request(path)[0] == 200}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            content = operation.get("requestBody", {}).get("content", {})
            body = content.get("application/json", {}).get("schema", {})
            routes[f"{method.upper()} {path}"] = {
                "parameters": sorted(entry["name"] for entry in operation.get("parameters", ())),
                "body": sorted(set(list_fields(body, document["components"]["schemas"]))),
            }
    return routes


def list_fields(schema, definitions, path=""):
    """Nested fields as `messages.role`, and each value of an enum as `messages.role=user`."""
    if (name := schema.get("$ref", "").rpartition("/")[2]) in definitions:
        others = {key: value for key, value in definitions.items() if key != name}  # ends cycles
        yield from list_fields(definitions[name], others, path)
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path}={value}"
    for name, field in schema.get("properties", {}).items():
        yield (inner := f"{path}.{name}" if path else name)
        yield from list_fields(field, definitions, inner)
    parts = [part for key in ("anyOf", "oneOf", "allOf") for part in schema.get(key, ())]
    for part in filter(None, [*parts, schema.get("items")]):
        yield from list_fields(part, definitions, path)


def describe_metrics(server):
    """The type and the label names of each series. Some appear only after a hand-off."""

    def scrape_after_handoff():
        series = {}
        for family in text_string_to_metric_families(server.request("/metrics")[1]):
            for sample in family.samples:
                entry = series.setdefault(sample.name, {"type": family.type, "labels": []})
                entry["labels"] = sorted({*entry["labels"], *sample.labels})
        return any("transport" in entry["labels"] for entry in series.values()) and series

    list(server.stream(REMOTE_PROMPT, max_tokens=8, temperature=0))
    server.wait_until_idle()
    return eventually(scrape_after_handoff, 30)
