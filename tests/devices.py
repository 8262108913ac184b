"""The devices under test. Only array-api-strict's simulated one needs no GPU."""

import functools

import array_api_strict
import numpy as np
import pytest

from fastlr.data import to_host

STRICT_DEVICE = array_api_strict.Device("device1")  # it refuses conversion to NumPy


def to_strict(values, device=STRICT_DEVICE):
    return array_api_strict.asarray(np.array(values), device=device)


def require_cuda_torch():
    """Return torch, or skip the test without a GPU."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch


def require_cupy():
    """Return CuPy, or skip the test without a GPU."""
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs CUDA")
    return cupy


def make_converter(library):
    """Return a function that copies an array to the device of `library`, and passes None on."""
    convert = to_strict
    if library == "torch":
        convert = functools.partial(require_cuda_torch().tensor, device="cuda")
    elif library == "cupy":
        convert = require_cupy().asarray
    return lambda values: None if values is None else convert(np.array(values))


def read_result(result, X):
    """Return a prediction in NumPy, after asserting that it is where X is."""
    assert type(result) is type(X)
    assert result.device == X.device
    return to_host(result)
