"""Runs the checks in order, and prints a line for each."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tandem.commands.doctor import machine_checks
from tandem.commands.doctor.engine_checks import EngineChecks
from tandem.commands.doctor.op_checks import OpChecks
from tandem.commands.doctor.recurrent_checks import check_gated_delta
from tandem.core.config import DeviceName, LibraryName
from tandem.core.errors import TandemError
from tandem.ops.backend import Backend


def run_doctor(device: DeviceName | None, library: LibraryName | None) -> bool:
    """Returns whether every check passed."""
    passed = [
        _run_check("driver", machine_checks.check_driver),
        _run_check("shared memory", machine_checks.check_shared_memory),
    ]
    passed.append(_run_check("framework", partial(machine_checks.check_framework, device, library)))
    if passed[-1]:
        backend = Backend.choose(device, library)
        passed.append(_run_check("compiler", partial(machine_checks.check_compiler, backend)))
    if not all(passed[2:]):
        print("\nThe ops were not run. Put that right, and try again.")
        return False
    with tempfile.TemporaryDirectory() as folder:
        checks = OpChecks(backend).by_name()
        checks["gated_delta"] = partial(check_gated_delta, backend)
        checks |= EngineChecks(backend, Path(folder)).by_name()
        passed += [_run_check(name, check) for name, check in checks.items()]
    where = f"on {backend.device} with {backend.library}"
    if all(passed):
        print(f"\nTandem works {where}.")
    else:
        print(f"\n{passed.count(False)} of {len(passed)} checks failed {where}.")
    return all(passed)


def _run_check(name: str, check: Callable[[], str]) -> bool:
    print(f"{name:<18}", end="", flush=True)  # first, in case the check crashes the process
    try:
        verdict, text = "ok", check()
    except machine_checks.Advice as advice:
        verdict, text = "note", str(advice)
    except Exception as error:  # a broken installation can raise anything
        verdict, text = "FAILED", str(error) if isinstance(error, TandemError) else repr(error)
    print(f"{verdict:<8}{text}", flush=True)
    return verdict != "FAILED"
