import pytest

from tests.cluster.server import Server
from tests.helpers.chat_tokenizer import add_tokenizer
from tests.helpers.tiny_models import save_random_model

KEY, ADMIN_KEY = "users-key", "admins-key"


@pytest.fixture(scope="package")
def shared_server(tmp_path_factory):
    """One cluster for all of these tests. Each leaves it idle, and with all its actors."""
    folder = tmp_path_factory.mktemp("watched")
    save_random_model(folder, "llama", max_position_embeddings=4096)
    flags = (
        "--device cpu --num-threads 1 --decode 2 --min-decode 2 --api-server-count 2 "
        "--min-remote-prefill 20 --num-blocks 256 --speculative ngram --no-adaptive-speculation "
        f"--served-model-name tiny --api-key {KEY} --admin-api-key {ADMIN_KEY} "
        "--enable-log-requests"
    )
    with Server(add_tokenizer(folder), flags, key=KEY) as shared_server:
        shared_server.model = "tiny"
        yield shared_server
