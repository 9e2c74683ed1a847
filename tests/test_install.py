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
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "-w", folder, ROOT)
    pip("install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def contents(site):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"bin", "tandem", "tandem_serve"}
    files = [*site.glob("bin/*"), *site.glob("tandem/**/*")]
    return {
        p.relative_to(site): p.read_bytes() for p in files if p.is_file() and p.suffix != ".pyc"
    }


def test_an_install_from_git_has_the_same_files_as_the_wheel(site, tmp_path):
    status = subprocess.run(["git", "status", "--porcelain"], cwd=ROOT, capture_output=True)
    if status.returncode or status.stdout:
        pytest.skip("not a clean git checkout")
    pip("install", "--no-deps", "--target", tmp_path, f"git+{ROOT.as_uri()}")
    assert contents(tmp_path) == contents(site)


def test_an_install_serves_colocated_on_dummy_weights(site, tiny_llama, tmp_path):
    assert Path("tandem/csrc/cuda/attention.cu") in contents(site)
    # An empty cache, so that the kernels are compiled from the installed sources.
    env = {"PYTHONPATH": str(site), "TANDEM_CACHE_DIR": str(tmp_path / "cache")}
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
