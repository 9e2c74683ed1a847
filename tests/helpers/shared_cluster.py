"""A pytest plugin: one real cluster, `shared_server`, for tests all over the tree.

It runs until the session ends. So the files that use it run last, after every other cluster has
stopped, and they must start none of their own. All their tests are marked `serial`.
"""

from pathlib import Path

import pytest

from tests.helpers.tiny_models import save_random_model

KEY, ADMIN_KEY = "users-key", "admins-key"

TESTS = Path(__file__).parents[1]
# Each file inherits the caches, counters and weights that the last one left, so the order is fixed.
# Files that use the cluster and are not listed follow these.
FILE_ORDER = (
    "commands/test_bench.py",
    "cluster/ingress/api/test_request_log.py",
    "deploy/test_monitoring.py",
    "cluster/ingress/page/test_page.py",
    "cluster/ingress/page/test_chat.py",
    "cluster/test_cache_tiers.py",
    "cluster/controller/test_sleep.py",
    "cluster/ingress/page/test_docs.py",
    "cluster/ingress/page/test_events.py",
    "commands/test_status.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    users = [item.path for item in items if "shared_server" in item.fixturenames]
    paths = dict.fromkeys([*(TESTS / name for name in FILE_ORDER), *users])
    positions = {path: position for position, path in enumerate(paths)}
    for item in items:
        if item.path in positions:
            item.add_marker("serial")
    yield  # pytest applies -m, and groups tests by their fixtures' parameters
    items.sort(key=lambda item: positions.get(item.path, -1))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """Each test leaves it idle, and with all its actors."""
    # Here, so that tests of ops and models need no HTTP client.
    from tests.cluster.server import Server
    from tests.helpers.chat_tokenizer import add_tokenizer

    folder = tmp_path_factory.mktemp("shared")
    save_random_model(folder, "llama", max_position_embeddings=4096)
    flags = (
        "--device cpu --num-threads 1 --decode 2 --min-decode 2 --api-server-count 2 "
        "--min-remote-prefill 20 --num-blocks 256 --speculative ngram --no-adaptive-speculation "
        f"--served-model-name tiny --api-key {KEY} --admin-api-key {ADMIN_KEY} "
        "--enable-log-requests --kv-offloading-size 0.05"
    )
    with Server(add_tokenizer(folder), flags, key=KEY) as server:
        server.model, server.folder = "tiny", folder
        yield server
