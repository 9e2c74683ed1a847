"""The YAML file of `tandem serve --config`, and the errors for bad settings."""

import pytest
from typer.testing import CliRunner

from tandem import LLM, TandemError
from tandem.cli import app
from tandem.core.config import ServeConfig

FILE = """\
# A comment
model: some/model
served-model-name: 1.10

max_model_len: 2048
rebalance: no
num-blocks:
api-key: 0123
"""


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Returns the settings that `tandem serve` would start with."""

    def run(content, *flags):
        started, path = [], tmp_path / "tandem.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        monkeypatch.setattr(
            "tandem.cluster.launch.local_cluster.serve_until_stopped", started.append
        )
        CliRunner().invoke(app, ["serve", "--config", str(path), *flags], catch_exceptions=False)
        return started[0]

    return run


@pytest.mark.parametrize(
    "content",
    [
        FILE,
        f"---\n{FILE}".strip(),
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
    ],
)
def test_a_file_loads_however_it_was_saved(serve, content):
    given = {"served_model_name": "1.10", "max_model_len": 2048, "api_key": "0123"}
    assert serve(content) == ServeConfig(model="some/model", rebalance=False, **given)


def test_flags_and_variables_override_the_file_even_with_a_default_value(serve, monkeypatch):
    monkeypatch.setenv("TANDEM_API_KEY", "other")
    config = serve(FILE, "mine", "--rebalance")
    assert (config.model, config.rebalance, config.api_key) == ("mine", True, "other")
    assert config.max_model_len == 2048
    assert serve("# nothing yet\n", "mine").model == "mine"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max-num-seq: 3", "max-num-seq is not a known setting; did you mean max-num-seqs\\?"),
        ("Block_Size: 3", "Block_Size is not a known setting; did you mean block_size\\?"),
        ("prefil:", "prefil is not a known setting; did you mean prefill\\?"),
        ("port: eighty", "port is invalid: .* got 'eighty'"),
        ("max-model-len: 5", "'max-model-len' is set twice"),
        ("decode: [1, 2]", "'decode' takes one value"),
        ("\tport: 1", "not valid YAML: .*indent with spaces"),
        ("host: \x00", "not valid YAML"),
        ("admin-api-key: my secret", "admin-api-key is invalid: [^;]*$"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_key(serve, line, message):
    with pytest.raises(TandemError, match=rf"tandem\.yaml, line 9: {message}"):
        serve(f"{FILE}{line}\n")


def test_other_ways_of_giving_settings_suggest_the_right_name_too():
    with pytest.raises(TandemError, match="did you mean max-model-len"):
        LLM("-", max_model_length=5)
    with pytest.raises(TandemError, match=r"^kv_cach_ratio is not .* mean kv_cache_ratio"):
        ServeConfig.from_mapping({"model": "-", "kv_cach_ratio": 1})
