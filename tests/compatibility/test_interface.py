"""Today's Tandem has the public names, flags and settings of every recorded release."""

import pytest
import yaml

from tests.compatibility import probe
from tests.compatibility.compare import (
    assert_nothing_lost,
    each_release,
    find_losses,
    load_record,
)


@pytest.fixture(scope="module")
def interface():
    return probe.describe_interface()


@each_release
def test_no_export_entry_point_flag_variable_or_make_target_is_lost(release, interface):
    assert_nothing_lost(load_record(release, "interface"), interface)


@each_release
@pytest.mark.parametrize("command", ["serve", "train-mtp"])
def test_a_settings_file_with_every_key_means_what_it_did(release, command):
    path, recorded = release / f"{command}.yaml", load_record(release, "settings")[command]
    assert {key.replace("-", "_") for key in yaml.safe_load(path.read_text())} == set(recorded)
    assert_nothing_lost(recorded, probe.read_settings(command, "--config", path))


@pytest.mark.parametrize(
    ("today", "losses"),
    [
        ({"flag": {"default": 1, "choices": ["b", "c", "a"]}, "required": [], "new": {}}, []),
        ({"required": ["x"]}, ["/flag is gone"]),
        ({"flag": None, "required": []}, ["/flag was"]),
        ({"flag": {"default": 2, "choices": ["a", "b"]}, "required": []}, ["/flag/default was 1"]),
        ({"flag": {"default": 1, "choices": ["a"]}, "required": []}, ["/flag/choices has lost b"]),
        ({"flag": {"default": 1, "choices": ["a", "b"]}, "required": ["y"]}, ["/required now has"]),
    ],
)
def test_additions_are_allowed_and_each_other_change_is_named(today, losses):
    recorded = {"flag": {"default": 1, "choices": ["a", "b"]}, "required": ["x"]}
    for line, start in zip(find_losses(recorded, today), losses, strict=True):
        assert line.startswith(start)
