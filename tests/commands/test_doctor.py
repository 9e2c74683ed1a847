"""`tandem doctor` runs every op, and finds broken ops and a broken machine."""

import subprocess
import sys
from collections import namedtuple

import pytest

from tandem.commands.doctor import machine_checks
from tandem.commands.doctor.engine_checks import EngineChecks
from tandem.commands.doctor.op_checks import OpChecks
from tandem.commands.doctor.run import run_doctor
from tandem.ops.kernels import Kernels

NOT_OPS = {"record_calls", "bind", "view", "view_bytes", "view_fp8", "tensor_at", "group"}
NOT_OPS |= {"data_group", "is_deterministic", "address_of"}
NOT_OPS |= {"quant_weight_bytes", "quant_scratch_bytes", "has_fp8_inputs"}
NOT_OPS |= {"can_expand_latents", "can_fuse_experts"}
NOT_OPS |= {"side_stream", "join_side_stream"}  # they only order the ops
COLLECTIVES = {"all_reduce", "all_gather", "barrier"}  # the doctor has one process
COLLECTIVES |= {"all_gather_rows", "reduce_scatter_rows"}
SOME_GPUS_ONLY = {"round_to_fp8", "bind_projection", "expanded_latent_attention"}
OPS = {name for name in dir(Kernels) if name[0] != "_"} - NOT_OPS - COLLECTIVES - SOME_GPUS_ONLY
# Without one of these an engine never ends a request, or reads outside its buffers.
ESSENTIAL = {"pack", "advance", "begin_drafts", "moe_combine"}
# These run, but the doctor's MTP head ignores the hidden states.
UNCHECKED = {"save_hidden_states", "load_hidden_states"}


def test_it_runs_every_op_and_finds_all_well(monkeypatch, capsys):
    called = set()
    for name in OPS:

        def spy(*arguments, name=name, op=getattr(Kernels, name), **options):  # noqa: B008
            called.add(name)
            return op(*arguments, **options)

        monkeypatch.setattr(Kernels, name, spy)
    assert run_doctor(None, None)
    assert called == OPS and "Tandem works on" in capsys.readouterr().out


@pytest.mark.parametrize("op", sorted(OPS - ESSENTIAL - UNCHECKED))
def test_an_op_that_does_nothing_is_found(monkeypatch, capsys, op):
    monkeypatch.setattr(Kernels, op, lambda *_, **__: None)
    if hasattr(OpChecks, op) or op == "gated_delta":  # its own check must find it, not an engine
        monkeypatch.setattr(EngineChecks, "by_name", lambda _: {})
    assert not run_doctor("cpu", None)
    assert "FAILED" in capsys.readouterr().out


def test_a_missing_compiler_is_named_and_fails_the_command(monkeypatch, tmp_path):
    monkeypatch.setenv("TANDEM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    command = [sys.executable, "-m", "tandem", "doctor", "--device", "cpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 1 and "Traceback" not in run.stderr
    assert "FAILED  the kernels need a C++ compiler" in run.stdout


def test_a_containers_small_shared_memory_gets_advice(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: namedtuple("Usage", "free")(64 << 20))
    with pytest.raises(machine_checks.Advice, match="--shm-size"):
        machine_checks.check_shared_memory()
