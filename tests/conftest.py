"""Shared set-up. Nothing here skips: a missing MPI or OpenCL fails the tests that need it."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def blobs(tmp_path):
    """203 samples of 19 numbers in 5 classes: no size divides a vector, a tile or a batch."""
    random = np.random.default_rng(0)
    labels = np.arange(253) % 5
    inputs = (random.normal(size=(5, 19))[labels] + random.normal(size=(253, 19))).astype(np.float32)
    path = tmp_path / "blobs.npz"
    np.savez(path, x_train=inputs[:203], y_train=labels[:203], x_test=inputs[203:], y_test=labels[203:])
    return str(path)
