"""Chooses the prompt chunks that take latent attention's expanded form.

It has far less arithmetic for a pair of tokens than the absorbed form. But it multiplies the whole
context with the heads' matrices, where the absorbed form multiplies only the new tokens. So a short
chunk on a long context is cheaper absorbed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.models.specs.latent_attention import MLASpec
from tandem.ops.batch import PromptChunk

_TILE = 128  # the expanded form pads tokens and keys to multiples of this
# In FLOP of a matmul that takes as long: its further launches, and unpacking a head's matrices.
_START_COST, _HEAD_COST = 4e9, 1.2e8
_ABSORBED_MATMUL_COST = 2  # of a FLOP, since its rows of latent size go through memory
_ABSORBED_BUSY_SHARE = 0.4  # its blocks have half the rows, and run faster beside idle SMs


@dataclass(frozen=True)
class ExpansionCosts:
    latent: MLASpec
    busy_rows: int  # pairs of a token and a head that keep the whole device busy, when expanded

    def count_expanded(self, chunks: Sequence[PromptChunk]) -> int:
        """How many of the last chunks to expand, for the shortest step."""
        absorbed = self._running_costs(chunks, is_expanded=False)
        expanded = self._running_costs(chunks[::-1], is_expanded=True)
        return min(range(len(chunks) + 1), key=lambda count: expanded[count] + absorbed[~count])

    def _running_costs(self, chunks: Sequence[PromptChunk], is_expanded: bool) -> list[float]:
        """Of none of the chunks, of the first, of the first two, and so on."""
        latent, heads = self.latent, self.latent.heads
        projection = 2 * heads * latent.rank * (latent.key_size + latent.value_size)
        pair = latent.expanded_pair_flops if is_expanded else latent.absorbed_pair_flops
        tile = _TILE if is_expanded else 1
        busy_rows = self.busy_rows * (1 if is_expanded else _ABSORBED_BUSY_SHARE)
        matmuls = _START_COST + heads * _HEAD_COST if is_expanded else 0
        costs, pairs, idle = [0.0], 0, 0.0
        for tokens, context in chunks:
            rows, keys = (-(-count // tile) * tile for count in (tokens, context))
            matmuls += projection * (keys if is_expanded else _ABSORBED_MATMUL_COST * rows)
            pairs += (own := heads * rows * (keys - (rows - tile) // 2))
            idle = max(idle, busy_rows * keys - own)  # while a few rows go through their keys
            costs.append(matmuls + pair * (pairs + idle))
        return costs
