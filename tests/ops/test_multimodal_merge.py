"""Merging pictures' embeddings into a step, and 3D RoPE."""

import numpy as np
import pytest

from tandem.core.pictures import Picture, Size
from tandem.engine.scheduler.output import MARKER, TEXT, RowStatus
from tandem.ops.attention import RopeParams
from tandem.ops.batch import MultimodalMerge
from tests.ops import oracles
from tests.ops.harness import Row, normal
from tests.ops.host_kv_pool import HostKVPool


def test_marks_find_their_tokens_though_an_earlier_row_ran_none(harness, rng):
    pictures = (Picture(Size(1, 0, 0), 3, 4, b"", b"", start=2),)  # 12 tokens in 4 positions
    rows = [
        Row([7] * 9, computed=8, status=RowStatus.STOPPED),
        Row([7] * 20, computed=19, pictures=pictures),
        Row([7] * 30, computed=5),
        Row([7] * 2),
    ]
    bound = harness.batch(rows, [(0, 1), (1, 1), (2, 4), (3, 2)])
    cache, x = normal(rng, 5, 2 * 1032), normal(rng, 8, 1032)
    marks = np.zeros((8, 4), int)
    marks[1:5] = [[TEXT, 1, 1, 1], [MARKER, 2, 2, 2], [4, 3, 4, 5], [0, 3, 4, 6]]
    ints = [harness.put(values, "int32") for values in (marks, [-1, -1, 1, -1], *[[9] * 8] * 3)]
    merge, residual = MultimodalMerge(harness.put(cache), *ints), harness.put(x, "float32")

    harness.kernels.multimodal_merge(bound, merge, residual, 4, 8)

    x[3:5] = cache[[4, 0], :1032]
    assert (harness.get(residual) == x).all()
    assert harness.get(merge.text_rows).tolist() == [1, 2, -1, -1, -1, 3, 3, -1]
    assert harness.get(merge.vision_rows).tolist() == [-1, -1, 2, 2, 2, -1, -1, -1]
    assert harness.get(merge.last_keys)[:7].tolist() == [19, 5, 6, 8, 8, 0, 1]
    expected = [[19 - 8] * 3, *marks[1:5, 1:].tolist(), [0] * 3, [1] * 3]
    assert harness.get(bound.buffers.coordinates)[:7].tolist() == expected

    harness.kernels.add_deepstack(bound, merge, 0, residual, 4, 8)

    x[3:5] += cache[[4, 0], 1032:]
    harness.assert_close(harness.get(residual), x)
    with pytest.raises(ValueError, match="no feature 2"):
        harness.kernels.add_deepstack(bound, merge, 1, residual, 4, 8)


@pytest.mark.parametrize(("dim", "spatial"), [(64, 22), (128, 44)])
def test_3d_rope_rotates_each_pair_by_its_own_coordinate(harness, rng, dim, spatial):
    bound = harness.batch([Row([0] * 10, blocks=[0])], [(0, 10)])
    coordinates, x = rng.integers(0, 500, (10, 3)), normal(rng, 10, 4, dim)
    harness.set(bound.buffers.coordinates, coordinates)
    frequencies = 1e3 ** -np.linspace(0, 1, dim // 2)
    rotation = RopeParams(harness.put(frequencies, "float32"), 1, True, spatial_pairs=spatial)
    qkv, pool = harness.put(x.reshape(10, -1)), HostKVPool(harness, (1, 2, 1, 16), dim, "auto")

    harness.kernels.rope_cache(bound, qkv, rotation, pool.upload(), 10)

    by_axis = [oracles.rotate(x[:, :2], along, frequencies, True) for along in coordinates.T]
    axes = np.repeat([1, 2] * (spatial // 2) + [0] * (dim // 2 - spatial), 2)
    harness.assert_close(harness.get(qkv).reshape(x.shape)[:, :2], np.choose(axes, by_axis))
