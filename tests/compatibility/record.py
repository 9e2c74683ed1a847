"""Records a release in tests/compatibility/releases/, by running that release's own code.

    mkdir /tmp/release && git archive NAME | tar -x -C /tmp/release
    .venv/bin/python -m tests.compatibility.record /tmp/release NAME

It takes about five minutes. Commit the new folder, and never edit it afterwards.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.compatibility.compare import RELEASES
from tests.compatibility.http_probe import describe_metrics, describe_routes, serve_recorded
from tests.helpers.tiny_models import save_random_model

HERE = Path(__file__).parent
VOCAB = 128
MODEL_SHAPE = {  # the attention matrices are square, so that a transposed one would load
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
}
PROMPTS, PROMPT_TOKENS, OUTPUT_TOKENS = 48, 6, 24
MIN_LEAD = 1e-3  # in logprob; other CPUs differ by about 1e-5, so they choose the same tokens

# A cluster that runs anywhere, from the release's folder.
RUNNABLE_SETTINGS = {
    "model": "model",
    "device": "cpu",
    "num-threads": 1,
    "num-blocks": 64,
    "min-remote-prefill": 0,
    "speculative": "mtp",
    "mtp-weights": "head",
    "adaptive-speculation": False,
    "served-model-name": "recorded",
}


class Release:
    """Runs the code of a checkout, in place of the Tandem that is installed."""

    def __init__(self, checkout):
        self.variables = {"PYTHONPATH": str(checkout)}
        imported = Path(self.probe("locate_package"))
        if not imported.is_relative_to(checkout):
            sys.exit(f"{checkout} is not a checkout of Tandem; Python imported {imported}")

    def python(self, *arguments):
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.check_output(command, env=os.environ | self.variables, text=True)

    def probe(self, function, *arguments):
        output = self.python(HERE / "probe.py", function, json.dumps(arguments, default=str))
        return json.loads(output.splitlines()[-1])


def record_settings(release, folder, known_keys):
    """For each command, a file that sets every key, and the values that the release reads."""
    examples, values = yaml.safe_load((HERE / "example_settings.yaml").read_text()), {}
    for command, example in examples.items():
        keys = [key.replace("_", "-") for key in known_keys[command]]
        if missing := [key for key in keys if key not in example]:
            sys.exit(f"example_settings.yaml needs values for {command}: {', '.join(missing)}")
        path = folder / f"{command}.yaml"
        path.write_text(yaml.safe_dump({key: example[key] for key in keys}, sort_keys=False))
        values[command] = release.probe("read_settings", command, "--config", path)
    return values


def record_head(release, folder):
    model, head = folder / "model", folder / "head"
    save_random_model(model, "llama", **MODEL_SHAPE)
    release.python("-m", "tandem", "build", "--device", "cpu")  # or it would use up the minutes
    flags = f"--device cpu --minutes 2 --draft-vocab-size {VOCAB * 3 // 4}"
    print(release.python("-m", "tandem", "train-mtp", model, "--out", head, *flags.split()))
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=PROMPT_TOKENS) for _ in range(2 * PROMPTS)]
    runs = release.probe("run_head", model, head, prompts, OUTPUT_TOKENS)
    return [run for run in runs if run.pop("min_lead") > MIN_LEAD][:PROMPTS]


def record_http(release, folder):
    (folder / "runnable.yaml").write_text(yaml.safe_dump(RUNNABLE_SETTINGS, sort_keys=False))
    with serve_recorded(folder, "", release.variables) as server:
        record = {"routes": describe_routes(server), "metrics": describe_metrics(server)}
    with serve_recorded(folder, "--metrics-prefix vllm", release.variables) as server:
        return record | {"vllm_metrics": describe_metrics(server)}


def save_record(folder, name, record):
    """As JSON in which a list of numbers takes one line."""
    text = json.dumps(record, indent=1)
    text = re.sub(r"\[\n[\d,\s]+\]", lambda match: json.dumps(json.loads(match[0])), text)
    (folder / f"{name}.json").write_text(text + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path, help="a folder with the release's files")
    parser.add_argument("name", help="the release's tag or commit")
    arguments = parser.parse_args()
    if (target := RELEASES / arguments.name).exists():
        sys.exit(f"{target} exists, and a release is recorded only once")
    release = Release(arguments.checkout.resolve())
    with tempfile.TemporaryDirectory() as work:  # so that a failure leaves no partial record
        (folder := Path(work, "record")).mkdir()
        interface = release.probe("describe_interface")
        save_record(folder, "interface", interface)
        save_record(folder, "settings", record_settings(release, folder, interface["config_keys"]))
        save_record(folder, "head_runs", record_head(release, folder))
        save_record(folder, "http", record_http(release, folder))
        shutil.copytree(folder, target)
    print(f"Recorded {target}.")


if __name__ == "__main__":
    main()
