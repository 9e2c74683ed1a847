"""Finding a model's files, in a folder or on Hugging Face."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tandem.core.errors import TandemError
from tandem.core.files import read_json

INDEX = "model.safetensors.index.json"
WHOLE = "model.safetensors"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    INDEX,
)


def find_folder(model: str) -> Path:
    """The model's folder. Of a hub model, only the small files have been fetched so far."""
    path = Path(model).expanduser()
    if path.is_file():
        raise TandemError(f"{model} is a file; name the folder that holds config.json")
    folder = path.absolute() if path.is_dir() else _fetch_small_files(model)
    if not (folder / "config.json").exists():
        raise TandemError(f"{model} has no config.json, so it is not a model that Tandem can load")
    return folder


def fetch_weights(model: str, folder: Path) -> None:
    """Adds a hub model's weights to its folder, and shows the progress."""
    if Path(model).expanduser().is_dir():
        return
    missing = [name for name in indexed_shards(folder) or [WHOLE] if not (folder / name).exists()]
    if missing:
        _download(model, allow_patterns=missing, revision=folder.name)


def indexed_shards(folder: Path) -> list[str]:
    weight_map = read_json(folder / INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise TandemError(f"{folder / INDEX}: weight_map must be an object")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise TandemError(f"{folder / INDEX} names {name!r}, which is not a file beside it")
    return sorted(set(weight_map.values()))


class _Silent(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _fetch_small_files(model: str) -> Path:
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise TandemError(f"there is no folder {model}")
    return _download(model, allow_patterns=list(_SMALL_FILES), tqdm_class=_Silent)


def _download(model: str, **options: Any) -> Path:
    try:
        return Path(snapshot_download(model, **options))
    except Exception as error:  # the hub client's, its HTTP library's or the file system's
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise TandemError(
            f"{model!r} is not a folder, and Hugging Face did not supply it ({reason}); "
            "check the name, and set HF_TOKEN for a private or gated model"
        ) from error
