"""An assistant's weights: finding and checking them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tandem.core.errors import TandemError
from tandem.models.architecture import Architecture
from tandem.models.assistant_spec import TOKEN_ORDER, AssistantSpec
from tandem.models.loader.checkpoint import Checkpoint
from tandem.models.loader.weight_source import WeightSource


@dataclass(frozen=True)
class AssistantWeights:
    spec: AssistantSpec
    source: WeightSource
    cluster_of: NDArray[np.int32] | None  # [vocab], if its tokens are in clusters

    @classmethod
    def open(cls, folder: Path, spec: AssistantSpec) -> "AssistantWeights":
        own = spec.decoder
        source = Checkpoint(
            folder, spec.weight_shapes(), quantization=own.quantization, layout=own.stored
        )
        if not spec.clusters:
            return cls(spec, source, None)
        vocab, stored = own.config.vocab_size, source.unused.get(TOKEN_ORDER)
        order = stored.read() if stored and stored.dtype in ("I32", "I64") else np.empty(0)
        if not np.array_equal(np.sort(order, axis=None), np.arange(vocab)):
            raise TandemError(
                f"the assistant in {folder} has use_ordered_embeddings, so it needs a "
                f"{TOKEN_ORDER} that lists each of the {vocab:,} token ids once"
            )
        cluster_of = np.argsort(order, axis=None) // (vocab // spec.clusters)
        return cls(spec, source, cluster_of.astype(np.int32))

    @property
    def token_table(self) -> NDArray[np.int32] | None:
        return self.cluster_of

    def digest(self) -> str:
        return self.source.digest()

    def draft_cost(self, target: Architecture) -> float:
        """The weights that one draft reads, as a share of those that the target reads."""
        return self.spec.parameters / target.step_parameters
