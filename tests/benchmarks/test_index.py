"""benchmarks/README.md lists every script, and every script can start."""

import os
import re
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "benchmarks"
INDEX = (BENCHMARKS / "README.md").read_text()
ROWS = re.findall(r"^\| `(\S+)` \|(.*)$", INDEX, re.MULTILINE)  # (script, the other cells)


def find_files(pattern):
    return sorted(str(path.relative_to(BENCHMARKS)) for path in BENCHMARKS.rglob(pattern))


def module_name(file):
    return "benchmarks." + file.removesuffix(".py").replace("/", ".")


MODULES = find_files("*.py")
PYTHON_SCRIPTS = [file for file in MODULES if '== "__main__"' in (BENCHMARKS / file).read_text()]


def test_the_index_lists_every_script_once_and_nothing_else():
    assert sorted(script for script, _ in ROWS) == sorted(PYTHON_SCRIPTS + find_files("*.sh"))


def test_each_rows_command_runs_its_script():
    for script, cells in ROWS:
        if script.endswith(".sh"):
            command = f"benchmarks/{script}"
            assert os.access(ROOT / command, os.X_OK)
        else:
            command = f"python -m {module_name(script).removesuffix('.__main__')}"
        assert re.search(f"`{re.escape(command)}[ `]", cells), script


def test_the_linked_pages_exist():
    pages = re.findall(r"\]\(([^)#]+)", INDEX)
    assert pages and [page for page in pages if not (BENCHMARKS / page).exists()] == []


@pytest.mark.parametrize("file", MODULES)
def test_a_module_imports_and_the_paths_that_it_names_exist(file):
    module = import_module(module_name(file).removesuffix(".__init__"))
    paths = [value for value in vars(module).values() if isinstance(value, Path)]
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("script", PYTHON_SCRIPTS)
def test_a_script_prints_its_help(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [script, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(BENCHMARKS / script), run_name="__main__")
    assert stop.value.code == 0 and "usage:" in capsys.readouterr().out


def test_the_sanitizer_names_tests_that_exist():
    script = (BENCHMARKS / "gpu/sanitize.sh").read_text()
    named = re.findall(r"(tests/[\w/.]+)(?:::(\w+))?", script)
    assert named
    for path, test in named:
        assert (ROOT / path).exists()
        assert not test or f"def {test}(" in (ROOT / path).read_text()
