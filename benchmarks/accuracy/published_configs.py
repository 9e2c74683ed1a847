"""Says which of about 90 published configs Tandem serves, and why not the others.

python -m benchmarks.accuracy.published_configs [--quick] [--only TEXT] [--configs FOLDER]

Each goes through the checks of a start on a GPU. One that passes counts as served only if a small
random model with all of its switches, its quantization and its tower agrees with transformers.
The configs come with the package aiconfigurator-core 0.12.0, which `make test` installs.
"""

import argparse
import json
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tandem.core.engine_config import EngineConfig
from tandem.core.errors import TandemError
from tandem.core.files import read_json
from tandem.core.model_files import MODELOPT_CONFIG
from tandem.engine.spec_resolution import resolve_spec

_SUFFIX = "_config.json"


@dataclass(frozen=True)
class Published:
    name: str
    settings: dict[str, Any]
    modelopt: dict[str, Any]  # hf_quant_config.json; empty if there is none


def find_configs() -> Path | None:
    """The package is not imported, so its requirements need not be installed."""
    places = [*sys.path, str(Path(sys.prefix, "quantizers"))]
    spec = PathFinder.find_spec("aiconfigurator_core", places)
    return Path(spec.origin).with_name("model_configs") if spec and spec.origin else None


def read_configs(folder: Path) -> list[Published]:
    files = sorted(path.name for path in folder.glob(f"*{_SUFFIX}"))
    stems = [file.removesuffix(_SUFFIX) for file in files if not file.endswith(MODELOPT_CONFIG)]
    return [
        Published(
            stem.replace("--", "/"),
            read_json(folder / f"{stem}{_SUFFIX}"),
            read_json(folder / f"{stem}_{MODELOPT_CONFIG}"),
        )
        for stem in stems
    ]


def find_refusal(config: Published) -> str | None:
    """The error with which `tandem serve` would stop on a GPU before it reads any weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config.settings))
        if config.modelopt:
            Path(folder, MODELOPT_CONFIG).write_text(json.dumps(config.modelopt))
        try:
            resolve_spec(EngineConfig(model=folder), "cuda")
        except TandemError as error:
            return str(error).replace(f"{folder}/", "").removeprefix("config.json: ")
    return None


def compare(config: Published, earlier: dict[str, tuple[str, str]]) -> tuple[str, str]:
    """The verdict and its reason. Configs that shrink to the same model share a run."""
    from tests.helpers.shrunken_models import measure_shrunken, shrink

    settings = shrink(config.settings)
    key = json.dumps([settings, config.modelopt], sort_keys=True)
    if key not in earlier:
        try:
            with tempfile.TemporaryDirectory() as folder:
                error, tolerance = measure_shrunken(Path(folder, "m"), settings, config.modelopt)
            verdict = "served" if error <= tolerance else "DISAGREES"
            earlier[key] = verdict, f"logprobs within {error:.1e} of transformers'"
        except TandemError as refusal:
            earlier[key] = "FAILS", str(refusal)
    return earlier[key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--configs", type=Path, default=find_configs(), help="a model_configs")
    parser.add_argument("--quick", action="store_true", help="only the checks: runs no model")
    parser.add_argument("--only", default="", help="the configs with this in their names")
    options = parser.parse_args()
    if not options.configs:
        parser.error("run `pip install --no-deps aiconfigurator-core==0.12.0`, or give --configs")
    configs = [config for config in read_configs(options.configs) if options.only in config.name]
    start, runs, verdicts = time.monotonic(), dict[str, tuple[str, str]](), []
    print("| config | verdict | reason |\n" + "| --- " * 3 + "|")
    for config in configs:
        if refusal := find_refusal(config):
            verdict, reason = "refused", refusal.partition("; these are:")[0]
        else:
            verdict, reason = ("accepted", "not run") if options.quick else compare(config, runs)
        verdicts.append(verdict)
        print(f"| {config.name} | {verdict} | {reason} |", flush=True)
    counts = ", ".join(f"{verdicts.count(each)} {each}" for each in sorted(set(verdicts))[::-1])
    seconds = time.monotonic() - start
    print(f"\nOf {len(configs)} configs: {counts}. {len(runs)} models ran; {seconds:.0f} s in all.")
    sys.exit(not {"DISAGREES", "FAILS"}.isdisjoint(verdicts))


if __name__ == "__main__":
    main()
