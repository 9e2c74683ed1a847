"""An installed copy serves by itself, away from the checkout. It borrows our dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.server import Server

ROOT = Path(__file__).parent.parent


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Empty, so that the kernels are compiled from the installed sources. It is keyed by their
    content, so the second install compiles only if its sources differ."""
    return tmp_path_factory.mktemp("cache")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves_colocated_on_dummy_weights(source, tiny_llama, tmp_path, cache):
    site, requirement = tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        pip("wheel", "--no-deps", "-w", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip("install", "--no-deps", "--target", site, requirement)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "tandem", "tandem_serve"}
    assert (site / "tandem/csrc/cuda/attention.cu").is_file()

    env = {"PYTHONPATH": str(site), "TANDEM_CACHE_DIR": str(cache)}
    flags = "--device cpu --prefill 0 --load-format dummy --served-model-name tiny"
    with Server(tiny_llama, flags, env, cwd=tmp_path) as server:
        reply = server.client.completions.create(
            model="tiny", prompt=[1] * 100, max_tokens=5, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 5
        assert [actor["role"] for actor in server.actors()] == ["decode"]
    script = "import tandem.cluster.worker as worker; print(worker.__file__)"
    found = subprocess.check_output(
        [sys.executable, "-c", script], env=env, cwd=tmp_path, text=True
    )
    assert found.startswith(str(site))
