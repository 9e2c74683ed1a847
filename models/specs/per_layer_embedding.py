"""Per-layer embeddings: a small input for each layer, which a third branch adds to the residual."""

from dataclasses import dataclass

from tandem.models.specs.shapes import Shapes

TABLE = "model.embed_tokens_per_layer.weight"
PROJECTION = "model.per_layer_model_projection"
PROJECTION_NORM = "model.per_layer_projection_norm.weight"
# Of each layer.
GATE, OUTPUT = "per_layer_input_gate", "per_layer_projection"
OUTPUT_NORM = "post_per_layer_input_norm.weight"


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    size: int  # of one layer's input
    vocab_size: int
    table_scale: float  # it is rounded to bfloat16, as transformers does
    pad_id: int  # the table's row for a picture's tokens

    def weight_shapes(self, hidden: int, layers: int) -> Shapes:
        return {
            TABLE: (self.vocab_size, layers * self.size),
            f"{PROJECTION}.weight": (layers * self.size, hidden),
            PROJECTION_NORM: (self.size,),
        }

    def layer_shapes(self, hidden: int) -> Shapes:
        return {
            f"{GATE}.weight": (self.size, hidden),
            f"{OUTPUT}.weight": (hidden, self.size),
            OUTPUT_NORM: (hidden,),
        }
