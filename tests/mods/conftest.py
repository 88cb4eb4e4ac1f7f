import pytest
from support.backends import BACKENDS

import attnkit


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param
