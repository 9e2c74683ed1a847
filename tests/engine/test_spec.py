"""An engine spec on a machine other than the one that made it."""

import pickle
import shutil

import pytest

from tandem.core.config import EngineConfig
from tandem.core.errors import TandemError
from tandem.engine.spec_resolution import resolve_spec


def test_the_template_travels_and_the_folder_is_found_anew(tiny_llama, tmp_path, monkeypatch):
    for home in ("head", "worker"):
        shutil.copytree(tiny_llama, tmp_path / home / "model")
    (template := tmp_path / "head/own.jinja").write_text("{{ messages }}")
    monkeypatch.setenv("HOME", str(tmp_path / "head"))
    spec = resolve_spec(EngineConfig(model="~/model", chat_template=template), "cpu")
    assert spec.folder == tmp_path / "head/model"
    sent = pickle.dumps(spec)

    shutil.rmtree(tmp_path / "head")
    monkeypatch.setenv("HOME", str(tmp_path / "worker"))
    received = pickle.loads(sent)
    assert received.folder == tmp_path / "worker/model"
    assert received.chat_template == "{{ messages }}"

    path = received.folder / "config.json"
    path.write_text(path.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 1'))
    with pytest.raises(TandemError, match="not the one that Tandem started with"):
        pickle.loads(sent).fetch_and_build()
