"""The contract suite: each test that takes `backend` runs once on every back end this machine has.

On a GPU a new mix of dtype, head size and options costs seconds to compile, and a new shape costs nothing. So tests
loop over shapes, and use fp16 at head size 64 unless they have a reason not to.
"""

import pytest
from support.backends import BACKENDS

import attnkit


@pytest.fixture(params=BACKENDS, ids=lambda backend: backend.name)
def backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.name != "hopper"], ids=lambda backend: backend.name)
def general_backend(request):
    """Those that take every option. Hopper declines lists, patterns over a cache, and indices but at latent heads."""
    with attnkit.use_backend(request.param.name):
        yield request.param


@pytest.fixture(params=[backend for backend in BACKENDS if backend.on_gpu], ids=lambda backend: backend.name)
def gpu_backend(request):
    with attnkit.use_backend(request.param.name):
        yield request.param
