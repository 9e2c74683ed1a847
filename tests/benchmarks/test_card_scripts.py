"""Scripts that are meant for a GPU, on the CPU with a tiny model."""

import json
import sys

import pytest

from benchmarks.gpu import plan_error, window_cache
from tests.helpers.tiny_models import tiny_settings


def run(script, flags, tmp_path, monkeypatch, capsys):
    """Returns its exit status, and the cells of its table."""
    config = tiny_settings("gemma3_text", model_type="gemma3_text", max_position_embeddings=1024)
    (shape := tmp_path / "tiny.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys, "argv", ["script", str(shape), "--device", "cpu", *flags.split()])
    with pytest.raises(SystemExit) as stop:
        script.main()
    lines = capsys.readouterr().out.splitlines()[2:]
    return stop.value.code, [[cell.strip() for cell in line.split("|")[2:-1]] for line in lines]


def test_windowed_layers_stop_growing(tmp_path, monkeypatch, capsys):
    status, rows = run(window_cache, "", tmp_path, monkeypatch, capsys)
    used, windowed = ([float(row[column]) for row in rows] for column in (2, 3))
    assert status == 0 and len(rows) > 3
    assert used[-1] > used[0] and len(set(windowed)) == 1 and windowed[0] > 0


def test_a_cpu_is_far_from_the_plan_for_an_h100(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(plan_error, "WARM_UP", plan_error.Workload(0, [(4, 2)]))
    monkeypatch.setattr(plan_error, "DETAILS", [(2, 8, 2)])
    flags = "--input-tokens 32 --output-tokens 4 --max-num-seqs 2 --rate-seconds 0.01"
    status, rows = run(plan_error, flags, tmp_path, monkeypatch, capsys)
    verdicts = {row[0]: row[-1] for row in rows}
    assert status == 1 and verdicts["KV tokens"] == "OVER 5%"
    assert {"TTFT alone, ms", "2 x (8 + 2) tokens, ms", "requests/s"} <= set(verdicts)
