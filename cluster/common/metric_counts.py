"""NEEDS A DOCSTRING."""

Counts = dict[tuple[str, str | int], float]  # by metric, and by label or bucket
CountsBySource = dict[str, Counts]  # by who counted


def merge_counts(counts_by_source: CountsBySource, other: CountsBySource) -> None:
    for name, counts in other.items():
        known = counts_by_source.setdefault(name, {})
        for key, count in counts.items():
            known[key] = max(known.get(key, 0), count)


def copy_counts(counts_by_source: CountsBySource) -> CountsBySource:
    return {name: dict(counts) for name, counts in counts_by_source.items()}
