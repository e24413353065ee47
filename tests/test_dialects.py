"""A table reads the same however it is saved, and its labels stay what they are."""

import gzip
import json
from itertools import product
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dfa
from dfa.config.sources import resolve
from dfa.data.preparation import load
from dfa.data.sources import read_source
from dfa.errors import DfaError

QUICK = {"layers": [16], "epochs": 30, "device": "numpy"}
COLUMNS = {
    "fractions": lambda random, rows: [f"{value:.2f}" for value in random.normal(size=rows) * 30],
    "small fractions": lambda random, rows: [f"{value:.4f}" for value in random.random(rows)],
    "exponents": lambda random, rows: [f"{value:.2e}" for value in random.normal(size=rows) * 1e-7],
    "whole": lambda random, rows: list(map(str, random.integers(-5, 2000, rows))),
    "with gaps": lambda random, rows: ["1.25", *random.choice(["1.5", "22.75", "NA"], rows - 1)],
    "words": lambda random, rows: list(random.choice(["red", "grün", "blue"], rows)),
    "phrases": lambda random, rows: list(random.choice(["New York", "Oslo", "a, b; c"], rows)),
}


def written(rows, delimiter, mark, newline):
    def cell(text):
        if text[-1].isdigit():
            text = text.replace(".", mark)
        needs_quotes = " " in text or (delimiter in text and delimiter.strip())
        return f'"{text}"' if needs_quotes else text

    rows = [[cell(text) for text in row] for row in rows]
    if delimiter in ("right", "left"):
        widths = [max(map(len, column)) + 1 for column in zip(*rows, strict=True)]
        pad = str.rjust if delimiter == "right" else str.ljust
        return "".join("".join(map(pad, row, widths)) + newline for row in rows)
    return "".join(delimiter.join(row) + newline for row in rows)


@settings(max_examples=250)
@given(
    kinds=st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=6),
    rows=st.sampled_from([6, 30, 70]),
    seed=st.integers(0, 99),
    delimiter=st.sampled_from([",", ";", "\t", "|", " ", "right", "left"]),
    mark=st.sampled_from(".,"),
    newline=st.sampled_from(["\n", "\r\n"]),
    header=st.booleans(),
    name=st.sampled_from(["t.csv", "t.txt.gz", "rate=0.1/t.data"]),
)
def test_any_dialect_reads_back_the_same(kinds, rows, seed, delimiter, mark, newline, header, name):
    random, kinds = np.random.default_rng(seed), ["fractions", *kinds]
    columns = [list(map(str, COLUMNS[kind](random, rows))) for kind in kinds]
    names = [f"column_{letter}" for letter in "abcdefg"[: len(kinds)]]
    text = written([*[names] * header, *zip(*columns, strict=True)], delimiter, mark, newline).encode()
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)
    table = read_source(name).train
    assert (table.has_header, len(table.columns)) == (header, len(kinds))
    for found, kind, cells in zip(table.columns, kinds, columns, strict=True):
        if kind in ("words", "phrases"):
            assert table.text(found).tolist() == cells
        else:
            np.testing.assert_array_equal(table.numbers(found), [float(cell.replace("NA", "nan")) for cell in cells])


FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)).round(3), columns=["a", "b"]).assign(
    label=np.repeat(["x", "y", "z"], 20)
)
REPEATING = FRAME.set_axis(np.arange(60) // 2)


def as_parquet(frame, metadata=None):
    option = f", KV_METADATA {{pandas: '{json.dumps(metadata)}'}}" if metadata else ""
    duckdb.connect().register("frame", frame).execute(f"COPY frame TO 't.parquet' (FORMAT parquet{option})")
    return "t.parquet"


def as_text(text):
    Path("t.txt").write_text(text)
    return "t.txt"


SAVED = {
    "an index that repeats": lambda: as_text(REPEATING.to_csv()),
    "an index of dates": lambda: as_text(FRAME.set_axis(pd.date_range("2020", periods=60)).to_csv()),
    "decimal commas": lambda: as_text(FRAME.to_csv(sep=";", decimal=",")),
    "an index with no heading": lambda: as_text(FRAME.to_csv(index_label=False)),
    "the same with tabs": lambda: as_text(FRAME.to_csv(index_label=False, sep="\t")),
    "NumPy's header with commas": lambda: as_text("# " + FRAME.to_csv(index=False)),
    "saved twice": lambda: as_text(pd.read_csv(as_text(REPEATING.to_csv())).to_csv()),
    "printed": lambda: as_text(REPEATING.to_string()),
    "printed without its index": lambda: as_text("Some measurements\n\n" + FRAME.to_string(index=False)),
    "a header as NumPy writes it": lambda: as_text("# " + FRAME.to_csv(sep=" ", index=False)),
    "tabs to align": lambda: as_text(FRAME.to_csv(sep="\t", index=False).replace("\t", "\t\t", 9)),
    "parquet": lambda: as_parquet(REPEATING.reset_index(names="__index_level_0__")),
    "parquet with a named index": lambda: as_parquet(REPEATING.reset_index(names="day"), {"index_columns": ["day"]}),
    "long ids": lambda: as_text(FRAME.assign(user_id=2**62 + np.arange(60)).to_csv(index=False)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_frame_has_only_its_own_columns(name):
    data = load(resolve({"data": SAVED[name]()}))
    assert [column.name for column in data.encoding.table.inputs] == ["a", "b"]
    np.testing.assert_allclose(data.train.inputs, FRAME[["a", "b"]], rtol=1e-6)


def test_columns_never_shift_when_matched_by_position():
    plain, indexed = (dfa.fit(as_text(FRAME.to_csv(index=index)), **QUICK) for index in (False, True))
    headless = dfa.fit(as_text(FRAME.to_csv(header=False)), **QUICK)
    for model, frame, index, header in product(
        (plain, indexed, headless), (FRAME, FRAME[["a", "b"]]), *[(True, False)] * 2
    ):
        path = as_text(frame.to_csv(index=index, header=header, sep=";", decimal="," if header else "."))
        if model is plain and index and not header and "label" not in frame:
            with pytest.raises(DfaError, match="could be 'a' or a saved index"):
                model.features(path)
        else:
            np.testing.assert_allclose(model.features(path), FRAME[["a", "b"]], rtol=1e-6)


def test_a_column_is_not_an_id_for_ending_like_one():
    paid = FRAME.assign(paid=np.random.default_rng(0).permutation(5000)[:60], userid=np.arange(60))
    assert [column.name for column in dfa.fit(paid, **QUICK).description.encoding.table.inputs] == ["a", "b", "paid"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a b label\n" + "1.5 2.5 1\n" * 5 + "1.5 0\n1 2 0\n", "row 7 has 2"),
        ("petal length petal width label\n" + "1.5 2.5 1\n1.0 2.0 0\n" * 4, "row 1 has 5"),
        ("a;b;label\n" + "1,5;2,5;1\n" * 5 + "1,5;0\n1;2;0\n", "row 7 has 2"),
        ("a;b;label\n" + "1.214;2,5;1\n931;0,5;0\n" * 4, "'1.214'.*decimals or thousands"),
    ],
)
def test_a_ragged_or_ambiguous_table_is_refused(text, cause):
    with pytest.raises(DfaError, match=cause):
        read_source(as_text(text))


def labelled(labels):
    number = np.arange(120) % len(labels)
    return pd.DataFrame({"a": number + np.random.default_rng(0).normal(size=120) / 9}).assign(
        label=[labels[each] for each in number]
    )


FORMS = {
    "text": lambda frame: as_text(frame.to_csv(index=False)),
    "wide text": lambda frame: as_text(pd.DataFrame(np.zeros((120, 110))).add_prefix("c").join(frame).to_csv()),
    "parquet": as_parquet,
    "pandas": lambda frame: frame,
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "labels", [[2**24, 2**24 + 1, 5], [2**53, 2**53 + 1, 2**53 + 2], ["EU", "NA", "AS"], ["de", "na", "fr"]], ids=str
)
def test_labels_stay_what_they_are(form, labels):
    frame = labelled(labels)
    data = FORMS[form](frame)
    model = dfa.fit(data, lr=0.03, **QUICK)
    assert model.predict(data).tolist() == frame.label.tolist()
    assert model.score(data) == 1


def test_a_row_with_no_label_is_not_scored():
    path = as_text(labelled(["x", None, "y"]).to_csv(index=False))
    assert dfa.fit(path, lr=0.03, **QUICK).score(path) == 1


def test_na_is_missing_among_words_and_asked_about_among_codes():
    assert dfa.fit(labelled(["Europe", "NA", "Asia"]), **QUICK).labels == ["Asia", "Europe"]
    assert dfa.fit(labelled(["Europe", "NA", "Asia"]), na_label=True, **QUICK).labels == ["Asia", "Europe", "NA"]
    assert dfa.fit(labelled(["+", "?", "-"]), **QUICK).labels == ["+", "-"]
    assert dfa.fit(labelled(["EU", "NA", "AS", None]), **QUICK).labels == ["AS", "EU", "NA"]
    with pytest.raises(DfaError, match="NA in column 'label' could be a class.*--na-label"):
        dfa.fit(labelled(["EMEA", "NA", "APAC"]), **QUICK)
    assert dfa.fit(labelled(["EMEA", "NA", "APAC"]), na_label=False, **QUICK).labels == ["APAC", "EMEA"]
