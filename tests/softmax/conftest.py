"""On a GPU, each mix of dtype, terms and class of row length is a kernel to compile. So tests loop over shapes, and
use fp16 rows of 40 unless they have a reason not to."""

import pytest
from support.backends import BACKENDS

import attnkit


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name != "hopper"], ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param
