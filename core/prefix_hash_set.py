"""The prefix hashes of one cache, and their changes.

Routers are sent only the changes. A GPU's cache has tens of thousands of hashes, and copying them
all would hold up the tokens that they travel with.
"""

PrefixChanges = dict[int, bool]  # for each hash, whether it has come or gone


class PrefixHashSet:
    def __init__(self) -> None:
        self.hashes: set[int] = set()
        self._changes: PrefixChanges = {}

    def add(self, digest: int) -> None:
        if digest not in self.hashes:
            self.hashes.add(digest)
            merge_changes(self._changes, {digest: True})

    def discard(self, digest: int) -> None:
        if digest in self.hashes:
            self.hashes.remove(digest)
            merge_changes(self._changes, {digest: False})

    def clear(self) -> None:
        merge_changes(self._changes, dict.fromkeys(self.hashes, False))
        self.hashes.clear()

    def take_changes(self) -> PrefixChanges:
        """Those since the last call."""
        changes, self._changes = self._changes, {}
        return changes


def merge_changes(earlier: PrefixChanges, later: PrefixChanges) -> None:
    """A hash's second change undoes its first, so changes that nobody takes do not pile up."""
    for digest, is_cached in later.items():
        if earlier.pop(digest, None) is None:
            earlier[digest] = is_cached


def apply_changes(hashes: set[int], changes: PrefixChanges) -> None:
    for digest, is_cached in changes.items():
        if is_cached:
            hashes.add(digest)
        else:
            hashes.discard(digest)
