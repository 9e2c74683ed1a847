"""What ingress replicas and controllers count, in a form that outlives each of them.

Each counts under its own name, and they pass all counts to each other. Counts only rise, so of two
copies the larger is the later.
"""

Counts = dict[tuple[str, str | int], float]  # by metric, and by label or bucket
CountsBySource = dict[str, Counts]  # by the process that counted


def merge_counts(into: CountsBySource, other: CountsBySource) -> None:
    for source, counts in other.items():
        known = into.setdefault(source, {})
        for key, count in counts.items():
            known[key] = max(known.get(key, 0), count)


def copy_counts(counts_by_source: CountsBySource) -> CountsBySource:
    return {source: dict(counts) for source, counts in counts_by_source.items()}
