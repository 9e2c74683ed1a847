"""An assistant: a small draft model with no cache of its own, whose layers read the target's."""

import math
from dataclasses import dataclass

from tandem.models.architecture import Architecture
from tandem.models.specs.shapes import Shapes

INPUT, OUTPUT = "model.pre_projection", "model.post_projection"
CENTROIDS = "model.masked_embedding.centroids"
TOKEN_ORDER = "model.masked_embedding.token_ordering"  # the tokens, cluster by cluster


@dataclass(frozen=True)
class AssistantSpec:
    decoder: Architecture  # each mixer's `kv_layer` is one of the target's layers
    target_hidden: int
    clusters: int = 0  # of tokens, each with a centroid; 0 if it may draft any token
    kept_clusters: int = 0  # a draft is from so many of the best

    def weight_shapes(self) -> Shapes:
        hidden = self.decoder.config.hidden_size
        shapes = self.decoder.weight_shapes()
        shapes[f"{INPUT}.weight"] = (hidden, 2 * self.target_hidden)
        shapes[f"{OUTPUT}.weight"] = (self.target_hidden, hidden)
        if self.clusters:
            shapes[f"{CENTROIDS}.weight"] = (self.clusters, hidden)
        return shapes

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values()))
