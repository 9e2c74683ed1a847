"""An MTP head's weights, in ERNIE-4.5's, DeepSeek's or Qwen's layout: finding, checking, saving."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tandem.core.errors import TandemError, short_repr
from tandem.core.weight_files import HEAD_FOLDER, weight_files
from tandem.models.architecture import Architecture
from tandem.models.loader.checkpoint import Checkpoint, stored_tensors
from tandem.models.loader.dummy_weights import DummyWeights
from tandem.models.loader.finite_check import describe_non_finite, is_finite
from tandem.models.loader.stored_tensor import StoredTensor
from tandem.models.loader.unused_tensors import is_buffer
from tandem.models.loader.weight_source import WeightSource
from tandem.models.specs.shapes import Shapes, prefix_shapes

HEAD_FILE = "mtp.safetensors"
FORMAT_VERSION = "1"
EMBEDDING_NORM = "model.mtp_emb_norm.0"
HIDDEN_NORM = "model.mtp_hidden_norm.0"
PROJECTION = "model.mtp_linear_proj.0"
BLOCK = "model.mtp_block.0"
VOCABULARY = "model.mtp_vocabulary"  # the draft vocabulary, which only Tandem's heads have
_VERSION_KEY = "tandem_mtp_version"
_LATER_BLOCK = re.compile(r"model\.mtp\.layers\.[1-9]")  # the first one makes every draft
_ASSISTANT_PROJECTION = "model.pre_projection.weight"


@dataclass(frozen=True)
class HeadNames:
    """What a checkpoint calls the head's weights. The defaults are ERNIE-4.5's."""

    prefix: str = "model.mtp_"
    embedding_norm: str = EMBEDDING_NORM
    hidden_norm: str = HIDDEN_NORM
    projection: str = PROJECTION
    block: str = BLOCK
    final_norm: str | None = None  # without one, it has the target's
    copies: tuple[str, ...] = ()  # prefixes of the target's weights, which are not read again

    @classmethod
    def of(cls, architecture: Architecture) -> "HeadNames":
        if architecture.stored.has_mtp_module:
            return cls(
                prefix="model.mtp.",
                embedding_norm="model.mtp.pre_fc_norm_embedding",
                hidden_norm="model.mtp.pre_fc_norm_hidden",
                projection="model.mtp.fc",
                block="model.mtp.layers.0",
                final_norm="model.mtp.norm",
                copies=("model.mtp.embed_tokens.", "model.mtp.shared_head.head."),
            )
        if not architecture.mtp_is_extra_layer:
            return cls()
        layer = f"model.layers.{architecture.config.num_hidden_layers}"
        return cls(
            prefix=f"{layer}.",
            embedding_norm=f"{layer}.enorm",
            hidden_norm=f"{layer}.hnorm",
            projection=f"{layer}.eh_proj",
            block=layer,
            final_norm=f"{layer}.shared_head.norm",
            copies=(f"{layer}.embed_tokens.", f"{layer}.shared_head.head."),
        )

    def includes(self, name: str) -> bool:
        is_own = name.startswith(self.prefix) and not name.startswith(self.copies)
        return name == VOCABULARY or (is_own and not _LATER_BLOCK.match(name))


def with_trained_head(architecture: Architecture) -> Architecture:
    """The model with a head from `tandem train-mtp`, which is dense and in ERNIE-4.5's layout
    whatever the family's own is."""
    if not architecture.mtp_is_extra_layer:
        return architecture
    experts, head = architecture.experts, architecture.config.num_hidden_layers
    experts = experts and replace(experts, layers=tuple(n for n in experts.layers if n != head))
    return replace(architecture, experts=experts, mtp_is_extra_layer=False)


def head_shapes(architecture: Architecture) -> Shapes:
    c, names = architecture.config, HeadNames.of(architecture)
    norms = (names.embedding_norm, names.hidden_norm, names.final_norm)
    shapes: Shapes = {f"{norm}.weight": (c.hidden_size,) for norm in norms if norm}
    shapes[f"{names.projection}.weight"] = (c.hidden_size, 2 * c.hidden_size)
    return shapes | prefix_shapes(names.block, architecture.layer_shapes(c.num_hidden_layers))


@dataclass(frozen=True)
class MtpWeights:
    source: WeightSource
    vocabulary: NDArray[np.int32] | None = None  # the only tokens that it drafts, ascending
    has_trained_layout: bool = False  # in place of another that its family has

    @classmethod
    def dummy(cls, architecture: Architecture) -> "MtpWeights":
        return cls(DummyWeights(head_shapes(architecture), architecture.quantization))

    @classmethod
    def open(
        cls, location: Path, architecture: Architecture, load_format: str = "auto"
    ) -> "MtpWeights":
        """From a file, or a folder with a head or a whole model. Refuses what does not fit."""
        if not location.exists():
            raise TandemError(f"there is no file or folder {location}")
        if (location / HEAD_FILE).exists():
            location /= HEAD_FILE
        elif weight_files(location / HEAD_FOLDER):
            location, load_format = location / HEAD_FOLDER, "auto"
        is_empty = location.is_dir() and not weight_files(location, load_format)
        layout = architecture.stored
        tensors = {} if is_empty else stored_tensors(location, load_format, layout)
        is_trained = architecture.mtp_is_extra_layer and f"{PROJECTION}.weight" in tensors
        architecture = with_trained_head(architecture) if is_trained else architecture
        names = HeadNames.of(architecture)
        stored = {name: tensor for name, tensor in tensors.items() if names.includes(name)}
        if not stored:
            raise _no_head_error(location, tensors, architecture)
        for path in {
            tensor.path for tensor in stored.values() if tensor.path.suffix != ".pdparams"
        }:
            _check_version(path)
        shapes = head_shapes(architecture)
        source = Checkpoint(
            location, shapes, load_format, quantization=architecture.quantization, layout=layout
        )
        for name, tensor in stored.items():
            if name in source.unused and name != VOCABULARY and not is_buffer(tensor):
                raise TandemError(
                    f"{tensor.path}: {name} of shape {list(tensor.shape)} has no place in a head "
                    "for this model"
                )
        ids = stored.get(VOCABULARY)
        vocabulary = _read_vocabulary(ids, architecture.config.vocab_size) if ids else None
        return cls(source, vocabulary, is_trained)

    def applied_to(self, architecture: Architecture) -> Architecture:
        """The model, with this head as the layer after its last."""
        return with_trained_head(architecture) if self.has_trained_layout else architecture

    @property
    def token_table(self) -> NDArray[np.int32] | None:
        return self.vocabulary

    def digest(self) -> str:
        return self.source.digest()

    def draft_cost(self, architecture: Architecture) -> float:
        """The weights that one draft reads, as a share of those that the target reads."""
        c = architecture.config
        tokens = c.vocab_size if self.vocabulary is None else len(self.vocabulary)
        layer = self.applied_to(architecture).active_parameters(c.num_hidden_layers)
        head = layer + (2 * c.hidden_size + tokens) * c.hidden_size
        return head / architecture.step_parameters


def save_head(
    folder: Path, weights: Mapping[str, NDArray[np.float32]], vocabulary: NDArray[np.int32]
) -> Path:
    """Writes atomically, so that a failure leaves an earlier head intact."""
    path, temporary = folder / HEAD_FILE, folder / f".{HEAD_FILE}.part"
    tensors = {name: np.ascontiguousarray(values) for name, values in weights.items()}
    for name, values in tensors.items():
        if not is_finite(values):
            raise TandemError(
                f"the training has diverged, so no head was saved: {name} "
                f"{describe_non_finite(values)}"
            )
    try:
        save_file(tensors | {VOCABULARY: vocabulary}, temporary, {_VERSION_KEY: FORMAT_VERSION})
        return temporary.replace(path)
    except (SafetensorError, OSError) as error:
        temporary.unlink(missing_ok=True)
        raise TandemError(f"cannot write {path}: {error}") from error


def _no_head_error(
    location: Path, tensors: Container[str], architecture: Architecture
) -> TandemError:
    if _ASSISTANT_PROJECTION in tensors:
        return TandemError(
            f"{location} is a Gemma 4 assistant; give --mtp-weights its folder, which must have "
            "its config.json and exist on every node"
        )
    remedy = "or make one with `tandem train-mtp`"
    if architecture.has_assistant:
        remedy = f"such as the folder of this model's published assistant, {remedy}"
    elif architecture.mtp_is_extra_layer:
        remedy = f"such as the published checkpoint of this model, {remedy}"
    elif architecture.stored.has_mtp_module:
        remedy = "such as the published checkpoint of this model, or use --speculative ngram"
    return TandemError(f"{location} has no MTP head; name one with --mtp-weights, {remedy}")


def _check_version(path: Path) -> None:
    """A head that Tandem did not write has no version, and is accepted."""
    with safe_open(path, framework="numpy") as file:
        version = (file.metadata() or {}).get(_VERSION_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise TandemError(
            f"{path} has format version {short_repr(version)}, but this Tandem reads "
            f"{FORMAT_VERSION}; upgrade Tandem"
        )


def _read_vocabulary(tensor: StoredTensor, vocab_size: int) -> NDArray[np.int32]:
    description = f"{tensor.path}: {tensor.name} of shape {list(tensor.shape)}"
    if tensor.dtype not in ("I32", "I64") or len(tensor.shape) != 1 or tensor.shape == (0,):
        raise TandemError(f"{description} must be a list of token ids")
    ids = np.unique(tensor.read())
    if ids[0] < 0 or ids[-1] >= vocab_size:
        raise TandemError(
            f"{description} has ids from {ids[0]} to {ids[-1]}, but the model's run from 0 to "
            f"{vocab_size - 1}"
        )
    return ids.astype(np.int32)
