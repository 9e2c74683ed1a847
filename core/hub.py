"""Finding a model's files, in a folder or on Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, list_repo_files, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from tandem.core.errors import TandemError
from tandem.core.weight_files import HEAD_FOLDER, formats, rank_of, weight_files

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
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "*.ttf",  # ERNIE-4.5-VL draws the time on a video's frames
    "additional_chat_templates/tool_use.jinja",
    *(format.index for format in formats()),
    f"{HEAD_FOLDER}/*.json",
)


def find_folder(model: str) -> Path:
    """The model's folder. Of a hub model, only the small files have been fetched so far."""
    path = Path(model).expanduser()
    if path.is_file():
        raise TandemError(f"{model} is a file; name the folder that holds config.json")
    folder = path.absolute() if path.is_dir() else _fetch_small_files(model)
    if not (folder / "config.json").exists():
        raise _not_a_model_error(model)
    return folder


def fetch_weights(model: str, folder: Path, load_format: str = "auto", below: str = "") -> None:
    """Adds a hub model's weights, or those of one subfolder, in one format. Shows the progress."""
    if Path(model).expanduser().is_dir() or not (folder / below).is_dir():
        return
    paths = weight_files(folder / below, load_format)
    if not paths or rank_of(paths[0]) is not None:  # no file says how many ranks there are
        try:
            paths = _list_weight_files(model, folder, load_format, below)
        except TandemError:
            if not paths:
                raise
    if missing := [str(path.relative_to(folder)) for path in paths if not path.exists()]:
        _download(model, allow_patterns=missing, revision=folder.name)


def _list_weight_files(model: str, folder: Path, load_format: str, below: str) -> list[Path]:
    """Where the weight files of a repository with no index belong."""
    with _explain_hub_errors(model):
        paths = [folder / name for name in list_repo_files(model, revision=folder.name)]
    paths = [path for path in paths if path.parent == folder / below]
    for format in formats(load_format):
        for pattern in (format.whole, format.parts):
            if found := [path for path in paths if path.match(pattern)]:
                return found
    return []


class _SilentProgressBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _fetch_small_files(model: str) -> Path:
    """At the commit that config.json comes from. A mirror's record of the repository may name a
    later one, whose files it lacks."""
    if model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise TandemError(f"there is no folder {model}")
    with _explain_hub_errors(model):
        try:
            commit = Path(
                hf_hub_download(model, "config.json", tqdm_class=_SilentProgressBar)
            ).parent.name
        except RemoteEntryNotFoundError:
            raise _not_a_model_error(model) from None
    return _download(
        model, revision=commit, allow_patterns=list(_SMALL_FILES), tqdm_class=_SilentProgressBar
    )


def _not_a_model_error(model: str) -> TandemError:
    return TandemError(f"{model} has no config.json, so it is not a model that Tandem can load")


def _download(model: str, **options: Any) -> Path:
    """Given a commit, some releases of the client ask the hub even when it is set to be offline."""
    with _explain_hub_errors(model):
        return Path(snapshot_download(model, local_files_only=is_offline_mode(), **options))


@contextmanager
def _explain_hub_errors(model: str) -> Iterator[None]:
    try:
        yield
    except TandemError:
        raise
    except Exception as error:  # the hub client's, its HTTP library's or the file system's
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise TandemError(
            f"{model!r} is not a folder, and Hugging Face did not supply it ({reason}); "
            "check the name, and set HF_TOKEN for a private or gated model"
        ) from error
