import shutil

import pytest

import agentcell
from support.roots import DEBIAN, Derived


@pytest.fixture(scope="package")
def derive(tmp_path_factory):
    derived = Derived(tmp_path_factory.mktemp("images") / "layout")
    yield derived.image
    shutil.rmtree(derived.path)


@pytest.fixture
def debian():
    with agentcell.Cell(image=DEBIAN) as opened:
        yield opened
