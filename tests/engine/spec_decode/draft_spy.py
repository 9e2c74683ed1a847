"""Sees what an MTP head makes of each context."""

import numpy as np

from tandem.engine.runner.model_runner import ModelRunner
from tandem.ops.kernels import Kernels
from tests.ops.harness import Harness


def watch_drafts(monkeypatch, device, see):
    """Calls `see(context, drafts, logits)` for each draft. A context ends in so many drafts."""
    draft, launch, get = Kernels.draft, ModelRunner.launch, Harness(device).get

    def watched(kernels, target, own, logits, scores, count, vocabulary):
        lengths = get(own.batch.length)
        draft(kernels, target, own, logits, scores, count, vocabulary)
        rows, known = get(own.buffers.entries)[:count, 0].tolist(), get(target.batch.length)
        tokens, values = get(own.batch.tokens), get(logits)
        for row in np.flatnonzero(get(own.batch.length) > lengths):
            context = tuple(tokens[row, : lengths[row]].tolist())
            see(context, int(lengths[row] - known[row]), values[rows.index(row)])

    def eagerly(runner, pool, plan):  # a graph would go past the spy
        runner._graphs.clear()
        return launch(runner, pool, plan)

    monkeypatch.setattr(ModelRunner, "launch", eagerly)
    monkeypatch.setattr(Kernels, "draft", watched)
