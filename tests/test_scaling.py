"""A column's units, and columns that say nothing, make no difference to a model."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dfa
from dfa.data.samples import Samples
from dfa.data.scaling import fit_scaling

ROWS = 3000
RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "normal": RANDOM.normal(size=ROWS),
        "share": RANDOM.random(ROWS),
        "count": RANDOM.poisson(3, ROWS).astype(float),
        "sparse": RANDOM.gamma(4, 1, ROWS) * (RANDOM.random(ROWS) < 0.1),
        "flag": (RANDOM.random(ROWS) < 0.3).astype(float),
    }
)
QUANTITY = ((TABLE - TABLE.mean()) / TABLE.std()).sum(axis=1).to_numpy() + 0.3 * RANDOM.normal(size=ROWS)
NOISE = 0.03


def held_out(table, classify=False):
    targets = QUANTITY > 0 if classify else QUANTITY
    return dfa.fit(table[:2000], targets[:2000], epochs=10).score(table[2000:], targets[2000:])


@pytest.fixture(scope="module")
def plain():
    scores = {classify: held_out(TABLE, classify) for classify in (False, True)}
    assert min(scores.values()) > 0.93
    return scores


def scaled(inputs, how="auto"):
    scale, offset, _ = fit_scaling(Samples("x", inputs, None), np.arange(len(inputs)), how)
    return inputs.reshape(len(inputs), -1) * np.array(scale) + offset


@settings(max_examples=30)
@given(
    name=st.sampled_from(list(TABLE)),
    power=st.integers(-60, 60),
    shift=st.sampled_from([0, -3, 1e3, -1e6, 1e10]),
    form=st.sampled_from(["frame", "array", "wide frame"]),
)
def test_a_columns_units_change_nothing(plain, name, power, shift, form):
    table = TABLE.assign(**{name: (TABLE[name] + shift) * 1.7 * 10.0**power})
    if form == "wide frame":
        table = pd.concat([table, pd.DataFrame(np.zeros((ROWS, 110))).add_prefix("blank")], axis=1)
    assert held_out(table.to_numpy() if form == "array" else table) == pytest.approx(plain[False], abs=0.01)


IRRELEVANT = {
    "noise": lambda random: random.normal(size=ROWS),
    "heavy tails": lambda random: np.exp(2 * random.normal(size=ROWS)),
    "wild tails": lambda random: random.standard_cauchy(ROWS) ** 2,
    "a code for missing": lambda random: np.where(np.arange(ROWS) == 2500, -9999, random.normal(size=ROWS)),
    "constant": lambda random: np.full(ROWS, 7e5),
    "constant but for rounding": lambda random: np.where(random.random(ROWS) < 0.5, 0.1 + 0.2, 0.3),
    "constant until it is used": lambda random: np.where(np.arange(ROWS) < 2000, 0, 1e6),
    "rare spikes": lambda random: 1e6 * (random.random(ROWS) < 0.002),
    "empty": lambda random: np.full(ROWS, np.nan),
    "mostly missing": lambda random: np.where(random.random(ROWS) < 0.98, np.nan, random.normal(size=ROWS)),
    "flag": lambda random: random.random(ROWS) < 0.5,
    "timestamps": lambda random: 1.7e9 + random.uniform(0, 50, ROWS),
    "dates": lambda random: np.datetime64("2020-01-01") + random.integers(0, 999, ROWS),
    "one word": lambda random: ["same"] * ROWS,
    "40 words": lambda random: [f"w{number}" for number in random.integers(0, 40, ROWS)],
    "rare words": lambda random: [f"w{number}" for number in random.zipf(1.3, ROWS) % 300],
    "free text": lambda random: [f"note {number}x" for number in random.permutation(ROWS)],
}


@pytest.mark.parametrize("kind", IRRELEVANT)
@settings(max_examples=3)
@given(seed=st.integers(0, 999), classify=st.booleans())
def test_an_irrelevant_column_changes_little(plain, kind, seed, classify):
    table = TABLE.assign(extra=IRRELEVANT[kind](np.random.default_rng(seed)))
    assert held_out(table, classify) == pytest.approx(plain[classify], abs=NOISE)


def test_statistics_come_from_every_row():
    inputs = RANDOM.normal(size=(300_000, 40)).astype(np.float32)
    inputs[:, 5] = 0
    inputs[[77_777, 123_457], 5] = 25_000
    found = scaled(inputs)
    assert 0.5 < found[:, 5].max() < 2
    np.testing.assert_allclose([found[:, 6].mean(), found[:, 6].std()], [0, 1], atol=1e-9)


@pytest.mark.parametrize("how", ["auto", "range"])
def test_a_table_that_looks_like_pixels_leaves_no_column_unscaled(how):
    inputs = np.c_[RANDOM.integers(0, 256, (500, 50)), RANDOM.integers(0, 2, 500)].astype(np.uint8)
    assert np.ptp(scaled(inputs, how), axis=0).min() >= 0.99


def test_pixels_share_a_scale_and_sensors_do_not():
    images = RANDOM.random((200, 6, 6)) * np.linspace(0.3, 1, 6)
    assert np.ptp(fit_scaling(Samples("x", images, None), np.arange(200), "auto")[0]) == 0
    readings = RANDOM.normal(size=(200, 10, 3)) * [1e5, 1, 1e-3]
    np.testing.assert_allclose(scaled(readings).std(axis=0), 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_is_not_taken_for_detail(dtype):
    third = dtype(0.3)
    inputs = np.array([[third, 16_000_000], [np.nextafter(third, dtype(1)), 16_000_001]] * 10, dtype)
    assert scaled(inputs)[:2].tolist() == [[0, -1], [0, 1]]


@pytest.mark.parametrize(
    "values",
    [
        [0, 0.1 + 0.2 - 0.3, -(2.0**-52)],
        [1, 0.99999994, 1.0000001],
        [0.3, 0.1 + 0.2],
        np.diff(np.linspace(0, 200, 2001)).tolist(),
    ],
)
def test_what_rounding_leaves_is_constant(values):
    assert not scaled(np.array(values * 10)[:, None]).any()


def test_a_wild_cell_is_held_alike_through_every_interface():
    inputs = np.array(TABLE, np.float32)
    inputs[2000, 0], inputs[2001, 0] = -9999, -7e7
    for name, values in {
        "x_train": inputs[:2000],
        "x_test": inputs[2000:],
        "y_train": QUANTITY[:2000],
        "y_test": QUANTITY[2000:],
    }.items():
        np.save(name, values)
    model, before = dfa.fit(".", epochs=5), inputs.copy()
    expected = model.predict(inputs[2000:])
    assert abs(expected[:2]).max() < 20 and (inputs == before).all()
    assert model.summary["test_r2"] == pytest.approx(model.score(inputs[2000:], QUANTITY[2000:]))
    model.save("model.onnx")
    exported = onnxruntime.InferenceSession("model.onnx").run(None, {"input": inputs[2000:]})[0][:, 0]
    for found in model.predict("x_test.npy"), model.predict(inputs[2000:2001]), exported:
        np.testing.assert_allclose(found, expected[: len(found)], atol=1e-4)


def test_a_constant_target_is_predicted_exactly():
    targets = np.c_[1e-6 * QUANTITY, np.full(ROWS, 5.0)]
    model = dfa.fit(TABLE, targets, epochs=5)
    assert (model.predict(TABLE)[:, 1] == 5).all()
    assert model.score(TABLE, targets) > 0.98
    assert model.score(TABLE, targets + np.c_[np.zeros(ROWS), RANDOM.normal(size=ROWS)]) < 0.5


def test_zoned_times_durations_and_truth_values_are_numbers():
    hours = np.arange(48)
    table = pd.DataFrame(
        {"when": pd.to_datetime(hours, unit="h", origin="2000-01-01", utc=True), "even": hours % 2 == 0}
    )
    table = table.assign(when=table.when.dt.tz_convert("+02:00"), long=pd.to_timedelta(hours, unit="h"))
    model = dfa.fit(table, hours / 7, epochs=1)
    np.testing.assert_allclose(model.features(table), np.c_[hours / 24, hours % 2 == 0, hours / 24], rtol=1e-6)
    table.assign(long=hours / 24).to_csv("saved.csv", index=False)
    np.testing.assert_array_equal(model.features("saved.csv"), model.features(table))


def test_timestamps_keep_their_detail_through_every_interface():
    seconds = 1_700_000_000 + RANDOM.integers(0, 100, 2000)
    late = seconds >= 1_700_000_050
    assert dfa.DFAClassifier(epochs=10).fit(seconds[:, None], late).score(seconds[:, None], late) > 0.97
    table = pd.DataFrame(np.zeros((2000, 120))).add_prefix("blank").assign(time=seconds, label=late)
    table.to_csv("wide.csv", index=False)
    model = dfa.fit("wide.csv", epochs=10)
    assert model.score("wide.csv") == model.score(table) > 0.97
    model.save("wide.onnx")
    (found,) = onnxruntime.InferenceSession("wide.onnx").run(["prediction"], {"input": model.features(table)})
    assert found.tolist() == model.predict(table).tolist()
