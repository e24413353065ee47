"""A mapped file is read a few steps at a time, whatever the schedule."""

import numpy as np
import pytest
from helpers import assert_identical, tensors, train_here

from dfa.engine import sweep

BATCH, STEPS_STAGED = 4, 3


@pytest.mark.parametrize("flags", [{"delay": 9}, {"trace": 30}, {"delay": 2, "trace": 5, "micro_batches": 2}], ids=str)
def test_staging_keeps_to_its_cap_and_changes_no_weight(blobs, monkeypatch, flags):
    arrays, staged, stage = np.load(blobs), [], sweep.Sweep._stage
    np.save("x.npy", arrays["x_train"])
    np.save("y.npy", arrays["y_train"])

    def watched(self, *arguments):
        stage(self, *arguments)
        if self.schedule.rule:
            staged.append(len(self._device.fed))

    monkeypatch.setattr(sweep, "_STAGED_NUMBERS", STEPS_STAGED * BATCH * 19)
    monkeypatch.setattr(sweep.Sweep, "_stage", watched)
    mapped, in_memory = (train_here(data=data, batch_size=BATCH, epochs=2, **flags) for data in ("x.npy", blobs))
    assert_identical(tensors(mapped), tensors(in_memory))
    # The forward pass and the first layer's lagging update each read their own steps.
    assert max(staged) <= 2 * STEPS_STAGED * BATCH
