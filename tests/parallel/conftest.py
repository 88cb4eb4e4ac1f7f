import contextlib

import pytest
from parallel.ranks import Ranks


@pytest.fixture(scope="session", params=[2, 4], ids="{}ranks".format)
def ranks(request, tmp_path_factory):
    with contextlib.closing(Ranks(request.param, tmp_path_factory.mktemp("group"))) as group:
        yield group


@pytest.fixture(params=["ring_attention", "ulysses_attention"])
def method(request):
    return request.param
