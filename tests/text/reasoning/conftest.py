from functools import cache

import pytest

from tandem.text.renderer import Renderer
from tests.helpers.family_folders import save_family


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    return cache(lambda name: Renderer(save_family(tmp_path_factory.mktemp(name), name), 520, 900))
