"""Deterministic Hypothesis settings, and the fixtures of all tests."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from fastlr.backends.partitions import opening
from tests.devices import make_converter

# No deadline: the first example includes the JIT compilation of the kernels.
settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def _keep_dask_blocks_apart(monkeypatch):
    """Test data is small enough to be concatenated, which would leave the partitions untested."""
    monkeypatch.setattr(opening, "GATHERED_BYTES", 0)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(params=["strict", "torch", "cupy"])
def to_device(request):
    return make_converter(request.param)
