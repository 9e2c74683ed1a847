"""The head node of deploy/rayservice.yaml. Nothing is launched."""

from unittest.mock import patch

from ray._private.accelerators import NvidiaGPUAcceleratorManager
from ray._private.resource_and_label_spec import ResourceAndLabelSpec

from tandem.cluster.ray_settings import node_variables
from tests.deploy.test_configs import load

HEAD = load("rayservice.yaml")["spec"]["rayClusterConfig"]["headGroupSpec"]


def test_the_head_offers_no_cores_and_none_of_its_hosts_gpus(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    flags = {name.replace("-", "_"): int(value) for name, value in HEAD["rayStartParams"].items()}
    with patch.object(NvidiaGPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4):
        spec = ResourceAndLabelSpec(**flags).resolve(is_head=True, node_ip_address="127.0.0.1")
    assert (spec.num_cpus, spec.num_gpus) == (0, 0)


def test_the_heads_proxy_gets_the_same_middleware_as_other_nodes(tmp_path):
    name = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
    [container] = HEAD["template"]["spec"]["containers"]
    assert {"name": name, "value": node_variables(tmp_path)[name]} in container["env"]
