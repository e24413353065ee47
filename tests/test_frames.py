"""Data frames are tables: they give what the same file would."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import ROOT, assert_identical
from hypothesis import given, settings
from hypothesis import strategies as st

import dfa

QUICK = {"layers": [8], "epochs": 3, "device": "numpy"}
RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "length": np.where(np.arange(80) % 9, RANDOM.normal(size=80), np.nan),
        "count": pd.array([None if i % 11 == 0 else i % 7 for i in range(80)], "Int64"),
        "colour": [["red", "None", None][i % 3] for i in range(80)],
        "picked": pd.date_range("2020-01-01", periods=80).where(np.arange(80) != 4),
        "label": pd.Categorical(np.where(np.arange(80) % 7 > 2, "ripe", "green")),
    }
)
INPUTS = FRAME.drop(columns="label")


@pytest.mark.parametrize("frame", [FRAME, FRAME.convert_dtypes()], ids=["numpy-types", "nullable"])
def test_a_frame_trains_the_model_that_its_file_would(frame):
    FRAME.to_csv("fruit.csv", index=False)
    expected = dfa.fit("fruit.csv", **QUICK)
    for model in dfa.fit(frame, **QUICK), dfa.fit(frame[INPUTS.columns], frame.label, **QUICK):
        assert_identical(model.tensors, expected.tensors)
        model.save("model.safetensors")
        assert (dfa.load("model.safetensors", "numpy").predict("fruit.csv") == expected.predict(frame)).all()


def test_a_polars_frame_does_too():
    FRAME.to_csv("fruit.csv", index=False)
    assert_identical(dfa.fit(pl.read_csv("fruit.csv"), **QUICK).tensors, dfa.fit("fruit.csv", **QUICK).tensors)


@settings(max_examples=6)
@given(st.permutations(list(INPUTS.columns)))
def test_columns_are_matched_by_name(names):
    model = dfa.fit(INPUTS, FRAME.label, test=(INPUTS[names], FRAME.label), **QUICK)
    np.testing.assert_array_equal(model.outputs(INPUTS[names]), model.outputs(INPUTS))
    assert model.summary["test_accuracy"] == model.score(INPUTS, FRAME.label)
    with pytest.raises(dfa.DfaError, match=f"no column '{names[0]}'"):
        model.predict(INPUTS[names[1:]])


def test_a_frame_of_numbers_and_its_array_are_interchangeable():
    frame = pd.DataFrame({"a": RANDOM.normal(5, size=80), "b": np.arange(80) % 2 == 0})
    array, labels = frame.to_numpy(float), frame.a > 5
    from_frame, from_array = dfa.fit(frame, labels, **QUICK), dfa.fit(array, labels, validation=0, **QUICK)
    assert from_frame.labels == [False, True]
    np.testing.assert_array_equal(from_frame.outputs(array), from_frame.outputs(frame))
    assert from_array.features(frame.assign(a=np.nan))[0, 0] == pytest.approx(frame.a.mean())


def test_targets_given_beside_a_file_are_the_ones_scored():
    FRAME.to_csv("fruit.csv", index=False)
    model = dfa.fit("fruit.csv", **QUICK)
    flipped = np.where(FRAME.label == "ripe", "green", "ripe")
    assert model.score("fruit.csv", flipped) == pytest.approx(1 - model.score("fruit.csv"))
    with pytest.raises(dfa.DfaError, match="80 inputs but 3 targets"):
        model.score("fruit.csv", flipped[:3])


def test_whole_numbers_that_are_not_class_numbers_need_a_task():
    x = RANDOM.normal(size=(300, 2))
    with pytest.raises(dfa.DfaError, match="--task"):
        dfa.fit(x, 3000 + 25 * (np.arange(300) % 40), **QUICK)
    assert len(dfa.fit(x, np.arange(300) % 40, **QUICK).labels) == 40


def test_strokes_in_a_frame():
    strokes = pd.read_csv(ROOT / "examples/strokes.csv")
    model = dfa.fit(strokes, strokes="sincos", out="run", **QUICK)
    by_time = strokes.sort_values("t", kind="stable")
    assert model.score(by_time) == model.score(strokes)
    with pytest.raises(dfa.DfaError, match="starts again"):
        model.predict(pd.concat([strokes, strokes]))
    with pytest.raises(dfa.DfaError, match="add --strokes"):
        dfa.fit(strokes, **QUICK)
    with pytest.raises(dfa.DfaError, match="--stroke-points cannot change with --init: the model has 16"):
        dfa.fit(strokes, init="run", stroke_points=8, **QUICK)
