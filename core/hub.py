"""Finding a model's files, in a folder or on Hugging Face."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import (
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    RemoteEntryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm

from tandem.core.errors import TandemError
from tandem.core.foreign_checkpoints import (
    ADAPTER_CONFIGS,
    ADAPTER_PICKLE,
    PEFT_CONFIG,
    PEFT_WEIGHTS,
    refuse_adapter,
    refuse_gguf,
    refuse_torch_pickles,
)
from tandem.core.model_files import MODELOPT_CONFIG
from tandem.core.weight_files import HEAD_FOLDER, TORCH_FILE, formats, rank_of, weight_files

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tiktoken.model")
_OLDER_VOCABULARY = ("vocab.json", "merges.txt")  # large, and of use only without the others
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    *_VOCABULARIES,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
_MODEL_FILES = (
    "config.json",
    MODELOPT_CONFIG,
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "*.ttf",  # ERNIE-4.5-VL draws the time on a video's frames
    *ADAPTER_CONFIGS,
    *(format.index for format in formats()),
    f"{HEAD_FOLDER}/*.json",
    *_TOKENIZER_FILES,
)


@dataclass(frozen=True)
class Location:
    """Where one machine found a model or a tokenizer, so that others find the same."""

    source: str  # a Hugging Face name, or a folder that does not depend on the working directory
    fetched: tuple[Path, ...] = ()  # a repository's small files, in the folder of their commit

    @classmethod
    def of(cls, name: str, folder: Path) -> Self:
        if is_folder(name):
            return cls(name if name.startswith("~") else str(folder))
        suffixes = (".json", ".jinja", ".model", ".txt")
        return cls(name, tuple(path for path in folder.iterdir() if path.suffix in suffixes))

    @property
    def commit(self) -> str | None:
        return self.fetched[0].parent.name if self.fetched else None

    @property
    def fetched_here(self) -> Path | None:
        """The folder, on a machine that has the files and so need not ask for them."""
        is_here = self.fetched and all(map(os.path.exists, self.fetched))
        return self.fetched[0].parent if is_here else None


def is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))


def find_folder(
    model: str,
    revision: str | None = None,
    download_dir: Path | None = None,
    may_be_adapter: bool = False,
) -> Path:
    """The model's folder. Of a hub model, only the small files have been fetched so far."""
    if not is_folder(model):
        refuse_gguf(model, [Path(model)])
    folder = _find(model, revision, download_dir, ("config.json", *ADAPTER_CONFIGS), _MODEL_FILES)
    if folder and may_be_adapter and (folder / PEFT_CONFIG).exists():
        return folder
    if folder:
        refuse_adapter(model, folder)
    if not (folder and (folder / "config.json").exists()):
        refuse_gguf(model, folder.iterdir() if folder else _gguf_files(model, revision))
        raise TandemError(f"{model} has no config.json, so it is not a model that Tandem can load")
    return folder


def find_adapter(name: str, revision: str | None, download_dir: Path | None) -> Path:
    """The folder of an adapter in PEFT's format, with its weights."""
    folder = Path(name).expanduser().absolute() if is_folder(name) else None
    if not folder and (_is_path(name) or os.path.isfile(name)):
        raise TandemError(f"there is no folder {name}; name the one that holds {PEFT_CONFIG}")
    if not folder and (folder := _find_snapshot(name, revision, download_dir, [PEFT_CONFIG])):
        for file in (PEFT_WEIGHTS, ADAPTER_PICKLE):  # the second only for its error
            if not (folder / PEFT_WEIGHTS).exists():
                _download(name, folder, [file], tqdm_class=_SilentProgressBar)
    if not (folder and (folder / PEFT_CONFIG).exists()):
        raise TandemError(f"{name} has no {PEFT_CONFIG}, so it is no adapter in PEFT's format")
    return folder


def find_head(name: str, revision: str | None, download_dir: Path | None) -> Path:
    """The folder of an EAGLE-3 head. Of a hub's, only config.json has been fetched so far."""
    folder = Path(name).expanduser().absolute() if is_folder(name) else None
    if not folder and (_is_path(name) or os.path.isfile(name)):
        raise TandemError("there is no such folder; name the one that holds the head's config.json")
    folder = folder or _find_snapshot(name, revision, download_dir, ["config.json"])
    if not (folder and (folder / "config.json").exists()):
        raise TandemError("it has no config.json, which an EAGLE-3 head needs")
    return folder


def fetch_head_weights(name: str, folder: Path) -> None:
    """Adds the safetensors of a hub's EAGLE-3 head, or for lack of those its pickle."""
    [preferred] = formats("safetensors")
    for patterns in ([preferred.whole, preferred.index, preferred.parts], [TORCH_FILE]):
        paths = weight_files(folder, "safetensors") or [folder / TORCH_FILE]
        if not (is_folder(name) or all(path.exists() for path in paths)):
            _download(name, folder, patterns)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in (*_VOCABULARIES, _OLDER_VOCABULARY[0]))


def find_config(model: str, revision: str | None = None) -> Path:
    """The model's config.json. Of a hub model, only that and ModelOpt's settings are fetched."""
    if is_folder(model) or _is_path(model):
        return find_folder(model) / "config.json"
    if not (folder := _find_snapshot(model, revision, None, ["config.json"])):
        refuse_gguf(model, _gguf_files(model, revision))
        raise TandemError(f"{model} has no config.json, so it is not a model that Tandem can load")
    _download(model, folder, [MODELOPT_CONFIG], tqdm_class=_SilentProgressBar)
    return folder / "config.json"


def _is_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _gguf_files(model: str, revision: str | None) -> list[Path]:
    """The files of a repository whose name suggests GGUF. Others are not worth a request."""
    if "gguf" not in model.lower():
        return []
    with _explain_hub_errors(model, revision):
        return [Path(name) for name in list_repo_files(model, revision=revision)]


def find_tokenizer(name: str, revision: str | None, download_dir: Path | None) -> Path:
    """The folder of --tokenizer, which need not hold a model."""
    vocabularies = (*_VOCABULARIES, _OLDER_VOCABULARY[0])
    try:
        folder = _find(name, revision, download_dir, vocabularies, _TOKENIZER_FILES)
    except TandemError as error:
        raise TandemError(f"--tokenizer: {error}") from error
    if not (folder and has_tokenizer(folder)):
        raise TandemError(f"--tokenizer: {name} has none of {', '.join(vocabularies)}")
    return folder


def fetch_weights(model: str, folder: Path, load_format: str = "auto", below: str = "") -> None:
    """Adds a hub model's weights, or those of one subfolder, in one format. Shows the progress."""
    if is_folder(model) or not (folder / below).is_dir():
        return
    paths = weight_files(folder / below, load_format)
    if not paths or rank_of(paths[0]) is not None:  # no file says how many ranks there are
        try:
            paths = _list_weight_files(model, folder, load_format, below)
        except TandemError:
            if not paths:
                raise
    if missing := [str(path.relative_to(folder)) for path in paths if not path.exists()]:
        _download(model, folder, missing)


def _list_weight_files(model: str, folder: Path, load_format: str, below: str) -> list[Path]:
    """Where the weight files of a repository with no index belong."""
    with _explain_hub_errors(model):
        paths = [folder / name for name in list_repo_files(model, revision=folder.name)]
    paths = [path for path in paths if path.parent == folder / below]
    for format in formats(load_format):
        for pattern in (format.whole, format.parts):
            if found := [path for path in paths if path.match(pattern)]:
                return found
    if not any(path.suffix in (".safetensors", ".pdparams") for path in paths):
        refuse_torch_pickles(model, paths)
        refuse_gguf(model, paths)
    return []


class _SilentProgressBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def _find(
    name: str,
    revision: str | None,
    download_dir: Path | None,
    landmarks: Sequence[str],
    files: Sequence[str],
) -> Path | None:
    """A folder, or a repository's `files`. None if the repository has none of the `landmarks`."""
    if is_folder(name):
        return Path(name).expanduser().absolute()
    if os.path.isfile(os.path.expanduser(name)):
        raise TandemError(f"{name} is a file; name the folder that holds {landmarks[0]}")
    if _is_path(name):
        raise TandemError(f"there is no folder {name}")
    if folder := _find_snapshot(name, revision, download_dir, landmarks):
        _download(name, folder, files, tqdm_class=_SilentProgressBar)
        if not any((folder / file).exists() for file in _VOCABULARIES):
            _download(name, folder, _OLDER_VOCABULARY, tqdm_class=_SilentProgressBar)
    return folder


def _find_snapshot(
    name: str, revision: str | None, download_dir: Path | None, landmarks: Sequence[str]
) -> Path | None:
    """The folder of the commit that a file comes from. A mirror's record of the repository may name
    a later one, whose files it lacks."""
    where: dict[str, Any] = {"revision": revision, "cache_dir": download_dir}
    for file in landmarks:
        with _explain_hub_errors(name, revision):
            try:
                path = hf_hub_download(name, file, tqdm_class=_SilentProgressBar, **where)
                return Path(path).parent
            except RemoteEntryNotFoundError:
                continue
            except EntryNotFoundError:  # the hub cannot be asked, but the cache may have another
                cached = (try_to_load_from_cache(name, other, **where) for other in landmarks)
                if found := [path for path in cached if isinstance(path, str)]:
                    return Path(found[0]).parent
                raise
    return None


def _download(name: str, folder: Path, patterns: Sequence[str], **options: Any) -> None:
    """Adds files to a snapshot, whose folder is CACHE/REPOSITORY/snapshots/COMMIT."""
    with _explain_hub_errors(name):
        snapshot_download(
            name,
            revision=folder.name,
            cache_dir=folder.parents[2],
            allow_patterns=list(patterns),
            local_files_only=is_offline_mode(),  # given a commit, some clients would ask anyway
            **options,
        )


@contextmanager
def _explain_hub_errors(model: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except TandemError:
        raise
    except RevisionNotFoundError as error:
        wanted = f"the revision {revision!r}" if revision else "the revision that is needed"
        raise TandemError(f"{model} lacks {wanted}; name a branch, a tag or a commit") from error
    except Exception as error:  # the hub client's, its HTTP library's or the file system's
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise TandemError(
            f"{model!r} is not a folder, and Hugging Face did not supply it ({reason}); "
            "check the name, and set HF_TOKEN for a private or gated model"
        ) from error
