"""Only ray_compat.py uses Ray's unstable API."""

import ast
import inspect
import os
import pkgutil
import re
from pathlib import Path

import pytest
import ray

import tandem
from tandem.cluster.common import ray_compat
from tests.helpers.network_namespace import ROOT


def is_stable(name):
    """Whether a dotted name is a public module of Ray, or is marked as stable public API."""
    parts = name.split(".")
    if any(part.startswith("_") or part in ("experimental", "core") for part in parts):
        return False
    # `ray.util.placement_group` is both a function and a module, and the function comes first.
    parent = pkgutil.resolve_name(".".join(parts[:-1]))
    value = getattr(parent, parts[-1], None) or pkgutil.resolve_name(name)
    if inspect.ismodule(value):
        return True
    mark = getattr(value, "_annotated_type", None)
    is_public = mark is ray.util.annotations.AnnotationType.PUBLIC_API
    return is_public and not re.search(r"PublicAPI \((alpha|beta)\)", value.__doc__ or "")


def unstable_uses(source):
    """Each line number and name at which the source uses Ray other than by its stable API."""
    nodes = list(ast.walk(ast.parse(source)))
    imported, uses = {}, []  # the full name behind each local one; every full name that is used
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                uses.append((node.lineno, package + alias.name))
                imported[alias.asname or alias.name] = package + alias.name

    def full_name(node):
        first, dot, rest = ast.unparse(node).partition(".")
        name = imported.get(first, first if first == "ray" else "") + dot + rest
        return name if re.fullmatch(r"ray(\.\w+)*", name) else ""

    found = set()
    for node in nodes:
        match node:
            case ast.Attribute(attr="_actor_id" | "address_info"):  # of objects that Ray returns
                if ast.unparse(node.value) != "self":
                    found.add((node.lineno, node.attr))
            case ast.Attribute():
                uses.append((node.lineno, full_name(node)))
            case ast.Call() if full_name(node.func) or ast.unparse(node.func).endswith(".options"):
                found |= {(k.lineno, k.arg) for k in node.keywords if (k.arg or "").startswith("_")}
            case ast.Constant(value=str(text)) | ast.FunctionDef(name=text):
                if re.search(r"\bray\.(_|experimental|core)|__internal_head__|__serve_", text):
                    found.add((node.lineno, text))
    found |= {(n, name) for n, name in uses if name.startswith("ray.") and not is_stable(name)}
    return sorted(found)


def test_no_other_module_uses_rays_unstable_api():
    paths = [
        Path(folder) / name
        for top in (Path(tandem.__file__).parent, ROOT / "benchmarks")
        for folder, _, names in os.walk(top, followlinks=True)
        for name in names
        if name.endswith(".py")
    ]
    uses = {path.resolve(): unstable_uses(path.read_text()) for path in paths}
    assert uses.pop(Path(ray_compat.__file__).resolve())
    found = [f"{path}:{line}: {name}" for path in uses for line, name in uses[path]]
    assert not found, "move these into ray_compat.py:\n" + "\n".join(found)


@pytest.mark.parametrize(
    "source",
    [
        "import ray; ray._private.state.actors()",
        "import ray as r; r.nodes()",
        "import ray.experimental.internal_kv",
        "from ray import cluster_resources",
        "from ray import serve; serve.status()",
        "from ray import serve; serve.get_replica_context().app_name",
        "from ray.core.generated import gcs_service_pb2",
        "from ray.serve.context import _get_global_client",
        "import ray; ray.util.list_named_actors()",
        "import ray; ray.util.get_node_ip_address()",
        "import ray; ray.init(_node_ip_address='127.0.0.1')",
        "handle._actor_id.hex()",
        "context.address_info['session_dir']",
        "patch('ray._private.node.Node.start_api_server')",
        "resources = {'node:__internal_head__': 1}",
        "def __serve_build_asgi_app__(self): ...",
    ],
)
def test_the_scan_finds_each_kind_of_unstable_use(source):
    assert unstable_uses(source)
