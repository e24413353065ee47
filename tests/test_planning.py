"""The timing of tasks, against a clock that the test drives."""

from itertools import chain, repeat

import pytest

from dfa.devices.numpy_device import NumpyDevice
from dfa.engine import costs
from dfa.engine.runner import Runner
from dfa.formulas.traced import Formulas
from dfa.network import Network


@pytest.mark.parametrize("slow_launches", [0, 4, 10])
def test_slow_first_launches_do_not_hide_small_tasks(monkeypatch, slow_launches):
    spent, launches = [], chain([300e-6] * slow_launches, repeat(40e-6))

    def program(first_tick, end_tick, first_step, end_step):
        spent.append(next(launches) + 2e-6 * (end_step - first_step))

    monkeypatch.setattr(costs, "perf_counter", lambda: sum(spent))
    monkeypatch.setattr(Runner, "program", lambda *_: program)
    device = NumpyDevice(Formulas("cross-entropy", "sgd"), "float32", 1)
    timed = costs.time_layers(device, Network.dense(8, [8], 3, ["relu"]), 4, "dfa", 1)
    assert [(cost.forward, cost.update) for cost in timed.layers] == [pytest.approx((2e-6, 2e-6))] * 2
