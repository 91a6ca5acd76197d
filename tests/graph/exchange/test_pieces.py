from types import SimpleNamespace

import numpy as np
import pytest

from outcore.graph.core.reads import list_streamed
from outcore.graph.exchange.pieces import Exchange, choose_splitters
from outcore.storage.tiles.layout import Fields


def collect(exchange, records, most=None, order=slice(None)):
    fields = Fields({"x": np.dtype(int)}, np.c_[list(map(len, records))])
    stage = SimpleNamespace(size=len(records), layout=SimpleNamespace(fields=fields))

    def gather(bucket):
        out = np.full(exchange.sizes[bucket], -1)
        reads = list_streamed(exchange.declare(stage, bucket, {"x": 1}, most=most, order=order))
        for (place, _, _), read in zip(
            exchange.list_pieces(bucket, most)[order], reads, strict=True
        ):
            out[place] = records[read.position][read.spans["x"]]
        return out

    return list(map(gather, range(len(exchange.sizes))))


@pytest.mark.parametrize("options", [{}, {"most": 3, "order": slice(None, None, -1)}])
@pytest.mark.parametrize("heavy", [0, 0.97, 1])
def test_items_go_there_and_back_in_parts_that_skew_cannot_overfill(heavy, options):
    random = np.random.default_rng(0)
    keys = np.where(random.random(1000) < heavy, 5, random.integers(0, 9, 1000)).reshape(20, 50)
    records = keys.argsort(kind="stable") + 50 * np.c_[:20]
    exchange = Exchange(np.array([np.bincount(each, minlength=10) for each in keys]))
    parts, buckets = exchange.split(120)
    assert parts.sizes.max() <= 120
    collected = collect(parts, records, **options)
    np.testing.assert_array_equal(np.concatenate(collected), keys.argsort(None, kind="stable"))
    np.testing.assert_array_equal(buckets.repeat(parts.sizes), np.sort(keys, None))
    np.testing.assert_array_equal(collect(parts.reverse(), collected, **options), records)


def test_splitters_share_a_sample_evenly():
    sample = np.random.default_rng(0).permutation(np.indices((4, 25)).reshape(2, -1).T)
    assert choose_splitters(sample, 5).tolist() == [[0, 0], [0, 20], [1, 15], [2, 10], [3, 5]]
