"""The variables that Tandem sets for Ray, few of which Ray documents."""

import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import ray

from tandem.cluster.ray_settings import configure_ray, free_port
from tests.helpers.network_namespace import ROOT

RAY_FOLDER = Path(ray.__file__).parent


def variables_that_ray_reads():
    """Names that its Python passes to a call or assigns to a constant, and those in its C++."""
    names = set()
    for path in RAY_FOLDER.rglob("*.py"):
        if "test" not in path.name:
            names.update(re.findall(rb'[(=]\s*"(RAY_\w+)"', path.read_bytes()))
    for path in (*RAY_FOLDER.glob("_raylet*.so"), RAY_FOLDER / "core/src/ray/gcs/gcs_server"):
        names.update(re.findall(rb"(RAY_\w+)\0", path.read_bytes()))
    return {name.decode() for name in names}


def test_ray_still_reads_every_variable_that_we_set(tmp_path):
    with patch.dict(os.environ, clear=True):
        configure_ray("127.0.0.1", tmp_path, 100)
        names = set(os.environ)
    for path in (ROOT / "deploy").iterdir():
        if path.is_file():
            names.update(re.findall(r"\b(RAY_\w+)=", path.read_text()))
    assert {"RAY_SERVE_ENABLE_HA_PROXY", "RAY_enable_autoscaler_v2"} <= names
    assert names - variables_that_ray_reads() == set()


def test_the_launch_imports_no_ray_before_it_has_set_the_variables():
    script = "import sys, tandem.cluster.launch.local_cluster; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_free_port_is_not_one_that_a_process_of_ray_may_take_meanwhile():
    from ray.scripts.scripts import start
    from ray.serve._private.constants import RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT

    defaults = {option.name: option.default for option in start.params}
    ports = [free_port() for _ in range(50)]
    assert defaults["max_worker_port"] < min(ports)
    assert max(ports) < RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT
