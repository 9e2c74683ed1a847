"""An EAGLE-3 head's weights: finding them, and checking them against its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from tandem.core.errors import TandemError
from tandem.core.weight_files import TORCH_FILE, weight_files
from tandem.models.architecture import EMBEDDING, LM_HEAD, Architecture
from tandem.models.eagle3_spec import LAYER, Eagle3Spec
from tandem.models.loader.checkpoint import Checkpoint, read_header
from tandem.models.loader.config_compare import architecture_digest
from tandem.models.loader.dummy_weights import DummyWeights
from tandem.models.loader.stored_tensor import StoredTensor
from tandem.models.loader.unused_tensors import refuse_unused
from tandem.models.loader.weight_mapping import model_name
from tandem.models.loader.weight_source import WeightSource
from tandem.models.specs.stored_layout import StoredLayout

# speculators keeps copies of the target's last weights while it trains.
_LAYOUT = StoredLayout(renames={"model.midlayer": LAYER}, unused=("model.verifier_",))
_OFFSETS, _MASK = "model.d2t", "model.t2d"


def head_files(folder: Path) -> list[Path]:
    """Empty if it has no weights."""
    pickled = folder / TORCH_FILE
    return weight_files(folder, "safetensors") or [pickled] * pickled.exists()


@dataclass(frozen=True)
class Eagle3Weights:
    spec: Eagle3Spec  # with the optional tensors that the files have
    source: WeightSource
    vocabulary: NDArray[np.int32] | None  # the only tokens that it drafts, ascending

    @classmethod
    def dummy(cls, spec: Eagle3Spec) -> "Eagle3Weights":
        is_reduced = spec.draft_vocab_size < spec.decoder.config.vocab_size
        ids = np.arange(spec.draft_vocab_size, dtype=np.int32) if is_reduced else None
        return cls(spec, DummyWeights(spec.weight_shapes()), ids)

    @classmethod
    def open(cls, folder: Path, spec: Eagle3Spec) -> "Eagle3Weights":
        tensors = [tensor for path in head_files(folder) for tensor in read_header(path)]
        if not tensors:
            raise TandemError(f"{folder} has no .safetensors weights, and no {TORCH_FILE}")
        stored = {model_name(tensor, _LAYOUT): tensor for tensor in tensors}
        if f"{LAYER}.hidden_norm.weight" not in stored:
            raise TandemError(
                f"{folder} is no EAGLE-3 head, since its layer has no hidden_norm; heads of "
                "EAGLE 1 and 2 are not supported"
            )
        spec = _with_stored_options(spec, stored)
        source = Checkpoint(folder, spec.weight_shapes(), layout=_LAYOUT, tensors=tensors)
        refuse_unused(source.unused, (), False, _LAYOUT.unused)
        return cls(spec, source, _read_vocabulary(folder, spec, stored))

    @property
    def token_table(self) -> NDArray[np.int32] | None:
        return self.vocabulary

    def digest(self) -> str:
        """Its entries in a KV block depend on its config.json too."""
        settings = vars(self.spec) | {"decoder": architecture_digest(self.spec.decoder)}
        return xxhash.xxh3_128_hexdigest(f"{self.source.digest()} {settings}".encode())

    def draft_cost(self, target: Architecture) -> float:
        """The weights that one draft reads, as a share of those that the target reads."""
        return self.spec.draft_parameters / target.step_parameters


def _with_stored_options(spec: Eagle3Spec, stored: Mapping[str, StoredTensor]) -> Eagle3Spec:
    """The makers' code ignores some keys that a config.json has from its target, such as
    tie_word_embeddings and attention_bias. What cannot be the target's must be stored."""
    attention = replace(
        spec.attention,
        qkv_bias=f"{LAYER}.self_attn.q_proj.bias" in stored,
        output_bias=f"{LAYER}.self_attn.o_proj.bias" in stored,
        qk_norm=f"{LAYER}.self_attn.q_norm.weight" in stored,
    )
    mlp_bias = f"{LAYER}.mlp.up_proj.bias" in stored
    is_narrower = spec.hidden_size != spec.target_hidden
    is_reduced = spec.draft_vocab_size != spec.decoder.config.vocab_size
    return replace(
        spec,
        decoder=replace(spec.decoder, mixers=(attention,), mlp_bias=mlp_bias),
        has_embedding=EMBEDDING in stored or is_narrower,
        has_lm_head=LM_HEAD in stored or is_narrower or is_reduced,
    )


def _read_vocabulary(
    folder: Path, spec: Eagle3Spec, stored: Mapping[str, StoredTensor]
) -> NDArray[np.int32] | None:
    """Draft token i is the model's token i + d2t[i], and t2d marks the same tokens."""
    size, whole = spec.draft_vocab_size, spec.decoder.config.vocab_size
    offsets, mask = stored.get(_OFFSETS), stored.get(_MASK)
    if offsets is None and size == whole:
        return None
    if offsets is None or offsets.dtype not in ("I32", "I64") or offsets.shape != (size,):
        raise TandemError(
            f"the head in {folder} has a draft_vocab_size of {size:,}, so it needs a d2t of as "
            "many integers"
        )
    ids = np.arange(size) + offsets.read()
    if ids[0] < 0 or ids[-1] >= whole or (np.diff(ids) <= 0).any():
        raise TandemError(
            f"{offsets.path}: i + d2t[i] must rise, and stay among the model's {whole:,} tokens"
        )
    if size == whole:
        return None
    if mask and mask.dtype == "BOOL":
        marked = np.flatnonzero(replace(mask, dtype="U8").read())
        if not np.array_equal(marked, ids):
            raise TandemError(f"{mask.path}: t2d marks other tokens than i + d2t[i] gives")
    return ids.astype(np.int32)
