"""Placement, schedules and the simulator, with no processes."""

from dataclasses import replace
from itertools import combinations, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dfa.network import Network, Slice
from dfa.parallel import simulator
from dfa.parallel.actions import Start, actions
from dfa.parallel.paper_model import Cost, Costs, paper_model
from dfa.parallel.placement import estimated_costs, place
from dfa.parallel.schedule import Schedule
from dfa.parallel.simulator import Cluster, Deadlock, Wire, simulate

FREE = Cluster(Wire(0, float("inf")))
networks = st.builds(
    Network.dense,
    st.integers(1, 900),
    st.lists(st.integers(1, 700), max_size=7),
    st.integers(2, 120),
    st.just(["relu"]),
)


@settings(max_examples=200)
@given(networks, st.integers(1, 70), st.booleans())
def test_every_neuron_has_one_owner(network, ranks, balanced):
    placement = place(network, ranks, balanced=balanced)
    assert placement.ranks == ranks
    for layer, pieces in zip(network.layers, placement.layers, strict=True):
        assert [neuron for piece in pieces for neuron in piece.neurons] == list(range(layer.width))
    assert all(len({piece.layer for piece in pieces}) == len(pieces) for pieces in placement.owned)
    if ranks > len(network.layers) and not balanced:
        assert max(map(len, placement.owned)) == 1
        assert not placement.owned[placement.helper]


def test_the_papers_layout():
    placement = place(Network.dense(196, [100, 50, 30], 10, ["relu"]), 15)
    assert [len(pieces) for pieces in placement.layers] == [7, 4, 2, 1]
    assert placement.helper == 14


def test_few_ranks_take_equal_shares_and_split_a_dominant_layer():
    network = Network.dense(4000, [1024, 32], 10, ["relu"])
    costs = estimated_costs(network)
    placement = place(network, 3)
    shares = [
        sum(costs[p.layer] * p.width / network.layers[p.layer].width for p in pieces) for pieces in placement.owned
    ]
    assert len(placement.layers[0]) == 3
    assert max(shares) < 1.05 * min(shares)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=7), st.integers(1, 7))
def test_whole_layers_are_shared_as_evenly_as_they_can_be(costs, ranks):
    network, every = Network.dense(8, [8] * (len(costs) - 1), 8, ["relu"]), range(len(costs))
    placement = place(network, ranks, costs, balanced=True, whole=every)
    cuts = combinations(every[1:], min(ranks, len(costs)) - 1)
    best = min(max(sum(costs[a:b]) for a, b in pairwise([0, *cut, len(costs)])) for cut in cuts)
    assert max(sum(costs[piece.layer] for piece in pieces) for pieces in placement.owned) == best
    assert placement.ranks == ranks


def test_placement_follows_the_costs():
    network = Network.dense(64, [64] * 3, 64, ["relu"])
    assert place(network, 2, [3, 1, 1, 1]).owned[0] == (Slice(0, 0, 64),)


@settings(max_examples=300)
@given(
    networks, st.integers(1, 40), st.booleans(), st.sampled_from(["dfa", "backprop", None]),
    st.integers(1, 6), st.integers(0, 6), st.integers(1, 9), st.sampled_from([1, 1, 2, 3]),
)  # fmt: skip
def test_no_deadlock_with_synchronous_sends(network, ranks, balanced, rule, micro_batches, delay, batch, replicas):
    placement = replace(place(network, max(1, ranks // replicas), balanced=balanced), replicas=replicas)
    schedule = Schedule(network, placement, batch, rule, micro_batches, delay * (rule == "dfa"), splits=True)
    assert simulate(schedule, lambda rank, task: 1.0, FREE).steady > 0


def test_the_simulator_does_see_a_deadlock(monkeypatch):
    def without_sends(schedule, rank):
        return [action for action in actions(schedule, rank) if rank or not isinstance(action, Start)]

    monkeypatch.setattr(simulator, "actions", without_sends)
    network = Network.dense(8, [8], 2, ["relu"])
    with pytest.raises(Deadlock):
        simulate(Schedule(network, place(network, 3), 4, "dfa"), lambda rank, task: 1.0, FREE)


def unit_time(schedule):
    """A whole batch's forward pass and update take a second each, in each layer."""
    return lambda rank, task: 0 if task.kind == "score" else len(schedule.rows(task.micros)) / schedule.batch


@pytest.mark.parametrize(("flags", "seconds"), [({}, 9), ({"delay": 8}, 2), ({"micro_batches": 8}, 2.0)])
def test_pipelines_pass_the_ceiling(flags, seconds):
    network = Network.dense(64, [64] * 7, 64, ["relu"])
    schedule = Schedule(network, place(network, 9), 64, "dfa", **flags)
    assert simulate(schedule, unit_time(schedule), FREE).steady == pytest.approx(seconds, rel=0.1)


def test_a_slow_link_limits_a_pipeline():
    network = Network.dense(64, [64], 16, ["relu"])
    schedule = Schedule(network, place(network, 2, [1, 1]), 100, "dfa", delay=4)
    slow = Cluster(FREE.local, Wire(0, 100 * 64 * 4 / 7), ranks_a_host=1)
    assert simulate(schedule, unit_time(schedule), slow).steady == pytest.approx(7, rel=0.3)


def test_the_papers_model_tops_out_near_two():
    network = Network.dense(64, [64] * 99, 64, ["relu"])
    assert paper_model(Costs(network, [Cost(1, 0, 1)] * 100, 0), place(network, 101)) == 200 / 101


@given(networks, st.integers(0, 20))
def test_the_output_layer_is_never_stale(network, delay):
    lags = [Schedule(network, place(network, 1), 4, "dfa", delay=delay).lag(i) for i in range(len(network.layers))]
    assert lags == sorted(lags, reverse=True)
    assert lags[-1] == 0
    assert lags[0] == (delay if network.last else 0)
