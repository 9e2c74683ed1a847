"""A real cluster starts from each recorded release's settings file, model and MTP head."""

from tests.cluster.server import eventually
from tests.compatibility.compare import assert_nothing_lost, each_release, load_record
from tests.compatibility.http_probe import describe_metrics, serve_recorded


@each_release
def test_it_gives_the_recorded_tokens_and_has_every_metric_under_vllms_prefix(release):
    def count_accepted_drafts():
        lines = server.request("/metrics")[1].splitlines()
        name = "vllm:spec_decode_num_accepted_tokens_total{"
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    run = max(load_record(release, "head_runs"), key=lambda run: run["accepted_drafts"])
    with serve_recorded(release, "--metrics-prefix vllm") as server:
        stream = server.stream(run["prompt"], max_tokens=len(run["tokens"]), temperature=0)
        assert [token for token, _ in stream] == run["tokens"]
        eventually(lambda: count_accepted_drafts() > run["accepted_drafts"] / 2)
        assert_nothing_lost(load_record(release, "http")["vllm_metrics"], describe_metrics(server))
