"""The files of deploy/monitoring, in a real Prometheus that scrapes a real cluster."""

import json
import math
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import yaml

from tandem.cluster.ray_settings import free_port
from tests.cluster.server import eventually

FOLDER = Path(__file__).parents[2] / "deploy" / "monitoring"
DASHBOARD = json.loads((FOLDER / "grafana/dashboards/tandem.json").read_text())
[GROUP] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]


def require_program(name):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    return name


def promtool(*arguments):
    command = [require_program("promtool"), *arguments]
    done = subprocess.run(command, cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, path, **fields):
        url = f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(fields)}"
        with urllib.request.urlopen(url, timeout=60) as response:
            return json.load(response)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def has_numbers(self, query):
        values = self.values(query)
        return values and all(map(math.isfinite, values))

    def has_scraped(self):
        try:
            return self.values("tandem:actors")
        except OSError:
            return False


@pytest.fixture(scope="module")
def prometheus(request, tmp_path_factory):
    command = [require_program("prometheus")]
    server = request.getfixturevalue("shared_server")  # only now, so that a skip starts no cluster
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] |= {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{server.port}"]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(FOLDER / "alerts.yml", folder)
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder)
    try:
        prometheus = Prometheus(address)
        eventually(lambda: process.poll() is not None or prometheus.has_scraped(), 90)
        assert process.poll() is None
        yield prometheus
    finally:
        process.kill()
        process.wait()


def test_promtool_accepts_the_config_and_each_alert_fires_when_it_should():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts_test.yml")
    cases = yaml.safe_load((FOLDER / "alerts_test.yml").read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert fired == {rule["alert"] for rule in GROUP["rules"]}


def test_every_panel_uses_the_provisioned_data_source():
    provisioned = (FOLDER / "grafana/provisioning/datasources/prometheus.yml").read_text()
    [source] = yaml.safe_load(provisioned)["datasources"]
    panels = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}


def test_every_query_of_every_panel_returns_numbers(shared_server, prometheus):
    [variable] = DASHBOARD["templating"]["list"]
    metric, label = re.fullmatch(r"label_values\((.+), (.+)\)", variable["query"]).groups()
    [instance] = prometheus.get(f"label/{label}/values", **{"match[]": metric})
    for token in (71, 72, 71, 72):
        list(shared_server.stream([token] * 100, max_tokens=40, temperature=0))
    shared_server.wait_until_idle()
    for name in ("kv_transfer_seconds_total", "busy_seconds_total"):
        eventually(partial(prometheus.values, f"max_over_time(tandem:{name}[5m]) > 0"), 60)

    for panel in DASHBOARD["panels"]:
        assert panel["type"] == "row" or panel["targets"]
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$instance", instance).replace("$__rate_interval", "5m")
            print(panel["title"], query)  # shown on failure
            eventually(partial(prometheus.has_numbers, query), 30)


def test_every_alert_reads_series_that_exist(prometheus):
    for rule in GROUP["rules"]:
        selectors = re.findall(r"(?:tandem:\w+|\bup\b)(?:\{.*?\})?", rule["expr"])
        assert selectors, rule["alert"]
        for selector in selectors:
            eventually(partial(prometheus.values, selector), 30)

    def health():
        return [rule["health"] for rule in prometheus.get("rules")["groups"][0]["rules"]]

    eventually(lambda: health() == ["ok"] * len(GROUP["rules"]), 60)
