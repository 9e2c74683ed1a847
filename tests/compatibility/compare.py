"""The recorded releases, and what today's Tandem lacks of one."""

import json
from pathlib import Path

import pytest

RELEASES = Path(__file__).parent / "releases"

each_release = pytest.mark.parametrize(
    "release", sorted(filter(Path.is_dir, RELEASES.iterdir())), ids=lambda folder: folder.name
)


def load_record(release, name):
    return json.loads((release / f"{name}.json").read_text())


def find_losses(recorded, today, path=""):
    """One line for each thing that a user of the release would miss.

    Today's dicts and lists may have more entries, except that a list named `required` may only
    have fewer. All other values must be equal.
    """
    if isinstance(recorded, dict) and isinstance(today, dict):
        losses = [f"{path}/{key} is gone" for key in recorded if key not in today]
        for key in filter(today.__contains__, recorded):
            losses += find_losses(recorded[key], today[key], f"{path}/{key}")
        return losses
    if isinstance(recorded, list) and isinstance(today, list):
        if path.endswith("/required"):
            return [f"{path} now has {item}" for item in today if item not in recorded]
        return [f"{path} has lost {item}" for item in recorded if item not in today]
    return [] if recorded == today else [f"{path} was {recorded!r} and is {today!r}"]


def assert_nothing_lost(recorded, today):
    losses = find_losses(recorded, today)
    assert not losses, "\n".join(losses)
