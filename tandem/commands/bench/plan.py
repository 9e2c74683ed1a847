"""From flags to a checked plan, so that a mistake shows before any load is sent."""

import json
import math
import os
import random
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tandem.commands.bench.flags import DEFAULT_INPUT_TOKENS, DEFAULT_REQUESTS, BenchFlags
from tandem.commands.bench.metrics import GoodputLimits
from tandem.commands.bench.trace import read_trace
from tandem.commands.bench.workload import MAX_TOKENS, Rate, RequestSpec
from tandem.commands.remote_server import RemoteServer
from tandem.core.errors import TandemError, short_repr

_MAX_REQUESTS = 1_000_000
_POSITIVE_FLAGS = "requests concurrency timeout speed max_ttft_ms max_tpot_ms max_e2e_ms"


@dataclass(frozen=True)
class BenchPlan:
    flags: BenchFlags
    remote: RemoteServer
    items: list[RequestSpec]  # the same at each rate
    rates: list[Rate]
    limits: GoodputLimits
    extra_body: dict[str, Any]
    seed: int
    output: Path | None
    plot: Path | None


def make_plan(flags: BenchFlags) -> BenchPlan:
    _check_numbers(flags)
    remote, extra_body = (
        RemoteServer.at(flags.url, flags.api_key),
        _parse_extra_body(flags.extra_body),
    )
    seed = random.SystemRandom().randrange(1 << 31) if flags.seed is None else flags.seed
    rates = [
        _parse_rate(part) for given in flags.rate or () for part in given.strip(", ").split(",")
    ]
    items = _make_requests(flags, random.Random(seed), needs_times=not rates or "trace" in rates)
    has_times = items[0].seconds is not None
    rates = rates or ["trace" if has_times else math.inf]
    if "trace" in rates and not has_times:
        raise TandemError("--rate trace needs a --trace with timestamps; give one, or a number")
    if "trace" not in rates and flags.speed != 1:
        raise TandemError("--speed only changes a trace's own times; leave it out, or use those")
    if flags.plot and flags.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise TandemError(f"--plot must end in .png, .svg or .pdf; got {short_repr(flags.plot)}")
    paths = [_expand_home(path) for path in (flags.trace, flags.output, flags.plot) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise TandemError("one file would overwrite another; give each its own name")
    output, plot = _check_writable("--output", flags.output), _check_writable("--plot", flags.plot)
    limits = GoodputLimits(flags.max_ttft_ms, flags.max_tpot_ms, flags.max_e2e_ms)
    return BenchPlan(flags, remote, items, rates, limits, extra_body, seed, output, plot)


def _check_numbers(flags: BenchFlags) -> None:
    for name in _POSITIVE_FLAGS.split():
        if (value := getattr(flags, name)) is not None and not 0 < value < math.inf:
            raise TandemError(f"--{name.replace('_', '-')} must be a number above 0; got {value}")
    if (flags.requests or 0) > _MAX_REQUESTS:
        raise TandemError(f"--requests may be at most {_MAX_REQUESTS:,}; got {flags.requests:,}")


def _make_requests(flags: BenchFlags, rng: random.Random, needs_times: bool) -> list[RequestSpec]:
    outputs = _parse_lengths("--output-tokens", flags.output_tokens)
    if flags.trace is None:
        inputs = _parse_lengths("--input-tokens", flags.input_tokens or str(DEFAULT_INPUT_TOKENS))
        count = flags.requests or DEFAULT_REQUESTS
        return [RequestSpec(rng.choice(inputs), rng.choice(outputs)) for _ in range(count)]
    if flags.input_tokens:
        raise TandemError("--trace gives the prompts; leave out --input-tokens")
    items = read_trace(_expand_home(flags.trace), flags.endpoint, flags.time_unit, needs_times)
    if (flags.requests or 0) > len(items):
        raise TandemError(f"{flags.trace} has only {len(items):,} requests; lower --requests")
    return [
        replace(item, output_tokens=item.output_tokens or rng.choice(outputs))
        for item in items[: flags.requests]
    ]


def _parse_lengths(flag: str, text: str) -> range:
    if found := re.fullmatch(r"\s*(\d{1,9})\s*(?:(?:-|:|\.\.)\s*(\d{1,9})\s*)?", text):
        low, high = int(found[1]), int(found[2] or found[1])
        if 1 <= low <= high <= MAX_TOKENS:
            return range(low, high + 1)
    raise TandemError(
        f"{flag} must be a count from 1 to {MAX_TOKENS:,}, or a range like 128-1024; "
        f"got {short_repr(text)}"
    )


def _parse_rate(text: str) -> Rate:
    if text.strip().lower() == "trace":
        return "trace"
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise TandemError(
        f"--rate takes numbers above 0, inf or trace, like 1,4,16; got {short_repr(text)}"
    )


def _parse_extra_body(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
        json.dumps(fields, allow_nan=False)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        example = '{"temperature": 0}'
        raise TandemError(
            f"--extra-body must be a JSON object like {example}; got {short_repr(text)}"
        )
    if reserved := fields.keys() & {"model", "prompt", "messages", "stream", "n"}:
        raise TandemError(f"--extra-body may not set {min(reserved)!r}; leave it out")
    return fields


def _expand_home(path: Path) -> Path:
    return Path(os.path.expanduser(path))


def _check_writable(flag: str, path: Path | None) -> Path | None:
    """Returns the expanded path. An earlier run's file is left as it is."""
    if path is None:
        return None
    path = _expand_home(path)
    try:
        existed = os.path.lexists(path)
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        problem = f"{flag} {path} cannot be written ({error.strerror})"
        raise TandemError(f"{problem}; give another path") from None
    return path
