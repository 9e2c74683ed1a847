"""Each rank reads only its share of the weights. Their digest takes all ranks' hashes."""

import pickle
import zlib

from tandem.engine.distributed.rank_group import RankGroup
from tandem.engine.engine_spec import EngineSpec
from tandem.models.loader.checkpoint import Checkpoint


def gather_weight_hashes(spec: EngineSpec, ranks: RankGroup) -> None:
    """Afterwards an attention group's first rank knows the digests of all that the actor has
    loaded."""
    read_samples(spec, ranks)
    exchange_hashes(spec, ranks)


def read_samples(spec: EngineSpec, ranks: RankGroup) -> None:
    if ranks.spans_nodes and isinstance(spec.weights, Checkpoint):
        spec.weights.read_samples()


def exchange_hashes(spec: EngineSpec, ranks: RankGroup) -> None:
    if ranks.parallel.ranks == 1:
        return
    sources = spec.weight_sources
    # The names of 45,000 matrices compress well, and every rank gets every rank's.
    own = zlib.compress(pickle.dumps([source.part_hashes() for source in sources]), level=1)
    gathered = ranks.all_gather(own)
    if ranks.shard.rank:
        return
    for packed in gathered[: ranks.rank] + gathered[ranks.rank + 1 :]:
        for source, hashes in zip(sources, pickle.loads(zlib.decompress(packed)), strict=True):
            source.add_part_hashes(hashes)
    for source in sources:
        source.digest()  # which refuses ranks that have read the same values differently
