"""Each reader on clean, untidy and broken files."""

import csv
import functools
import gzip
import hashlib
import http.server
import io
import resource
import struct
import tarfile
import threading
from contextlib import suppress
from pathlib import Path

import duckdb
import numpy as np
import pytest
from helpers import assert_identical, refuse, succeed, summary, tensors, train_here, train_many
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import dfa
from dfa.basics import machine
from dfa.config.sources import resolve
from dfa.data import downloads
from dfa.data.idx import read_idx
from dfa.data.preparation import load
from dfa.data.sources import read_source
from dfa.data.strokes import Sampler
from dfa.data.table import Table
from dfa.errors import DfaError

ROWS = [
    [f"{i * 0.37 % 5:.2f}", ["red", "grün", ""][i % 3], str(i * 7 % 11), ["café", "=1+1"][i % 2]] for i in range(60)
]
HEADER = ["length", "colour", "count", "label"]


def table(rows=ROWS, header=HEADER, delimiter=",", newline="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline, **options).writerows([header] * bool(header) + rows)
    return text.getvalue()


def loaded(content, name="table.csv", **flags):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load(resolve({"data": name, **flags}))


def test_a_table_is_understood():
    data = loaded(table([["", *ROWS[0][1:]], *ROWS[1:]]))
    length, colour, count = data.encoding.table.inputs
    assert (colour.categories, data.encoding.targets.labels) == (["grün", "red"], ["=1+1", "café"])
    training = [float(row[0]) for row, held in zip(ROWS[1:], data.held_out[1:], strict=True) if not held]
    np.testing.assert_allclose(
        data.train.inputs[:3], [[np.mean(training), 0, 1, 0], [0.37, 1, 0, 7], [0.74, 0, 0, 3]], rtol=1e-6
    )
    assert data.train.targets[:2, 0].tolist() == [1, 0]


COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
UNTIDY = {
    "semicolons and decimal commas": table(COMMAS, delimiter=";"),
    "quoted decimal commas": table(COMMAS),
    "tabs": table(delimiter="\t"),
    "byte-order mark and Windows line ends": "\ufeff" + table(newline="\r\n"),
    "title": "My measurements\n\n" + table(),
    "padded title": "My measurements,,,\n,,,\n" + table(),
    "blank rows": table([*ROWS[:9], [], ["", "", "", ""], *ROWS[9:], []]),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "spaces": table().replace(",", ", "),
    "decomposed accents": table().replace("é", "e\u0301"),
    "empty last column": table().replace("\n", ",\n"),
    "mixed line ends and a line of spaces": table().replace("\n", "\r\n", 9) + "  \n",
    "a slip of case": table().replace("red", "Red.", 1),
    "no header": table(header=None),
    "no header and decimal commas": table(COMMAS, None, ";"),
    "row numbers": table([[str(i), *row] for i, row in enumerate(ROWS)], ["", *HEADER]),
}


@pytest.mark.parametrize("name", UNTIDY)
def test_untidy_tables_read_like_the_clean_one(name):
    clean, untidy = loaded(table()), loaded(UNTIDY[name])
    np.testing.assert_array_equal(untidy.train.inputs, clean.train.inputs)
    np.testing.assert_array_equal(untidy.train.targets, clean.train.targets)
    assert (untidy.encoding.scale, untidy.encoding.targets) == (clean.encoding.scale, clean.encoding.targets)


def test_gzip_and_parquet():
    clean = loaded(table())
    duckdb.read_csv("table.csv").write_parquet("[t].parquet")
    for other in loaded(gzip.compress(table().encode()), "t.csv.gz"), load(resolve({"data": "[t].parquet"})):
        np.testing.assert_array_equal(other.train.inputs, clean.train.inputs)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table(header=["a", "b", "c", "d"]), "--target. The columns are a, b, c, d"),
        (table([row[::-1] for row in ROWS], None), "does not look like a label"),
        (table([*ROWS, ["tall", "red", "1", "café"]]), "'tall' in data row 61"),
        (table([[f"{i + 1},250", *row[1:]] for i, row in enumerate(ROWS)]), "decimals or thousands"),
        (table([[f"${row[0]}", *row[1:]] for row in ROWS]), "not a plain number"),
        (table([[f"{row[0]} mm", *row[1:]] for row in ROWS]), "numbers with a unit, such as '0.* mm'"),
        (table([*ROWS[:5], ROWS[5][:2], *ROWS[6:]]), "row 7 has 2"),
        (table([*ROWS, ["inf", "red", "1", "café"]]), "infinite"),
        (table().encode("cp1252"), "not UTF-8"),
        (table([]), "no rows"),
        ("", "empty"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(content, cause):
    with pytest.raises(DfaError, match=cause):
        loaded(content)


def test_prediction_matches_columns_by_name_and_keeps_labels_as_text():
    Path("train.csv").write_text(table(), encoding="utf-8")
    Path("new.csv").write_text(
        table([[row[2], "x", row[1], row[0]] for row in ROWS], ["Count", "extra", "colour", "length"]), encoding="utf-8"
    )
    Path("short.csv").write_text(table([row[1:] for row in ROWS], HEADER[1:]), encoding="utf-8")
    model = dfa.fit("train.csv", epochs=30, out="run")
    assert model.predict("new.csv").tolist() == model.predict("train.csv").tolist()
    assert "no column 'length'" in refuse("dfa.predict", "run", "--data", "short.csv")
    succeed("dfa.predict", "run", "--data", "train.csv", "--out", "p.csv", "--probabilities", "--confusion", "c.csv")
    rows, confusion = (
        list(csv.reader(Path(name).read_text(encoding="utf-8").splitlines())) for name in ("p.csv", "c.csv")
    )
    assert rows[0] == ["prediction", "probability_=1+1", "probability_café"]
    assert {row[0] for row in rows[1:]} == {"'=1+1", "café"}
    np.testing.assert_allclose(
        [list(map(float, row[1:])) for row in rows[1:]], model.predict_proba("train.csv"), rtol=1e-6
    )
    assert (int(confusion[1][1]) + int(confusion[2][2])) / 60 == model.score("train.csv")
    assert confusion[1][0] == "'=1+1"


def test_regression_with_two_targets_in_their_own_units():
    x = np.random.default_rng(0).normal(size=(400, 2))
    y = np.column_stack([5000 + 300 * x[:, 0] * x[:, 1], 0.01 * x[:, 1]])
    Path("t.csv").write_text(table(np.hstack([y, x]).tolist(), ["p", "q", "a", "b"]))
    succeed("dfa.train", "--data", "t.csv", "--target", "p,q", "--out", "run", ranks=3)
    assert summary("run")["val_r2"] > 0.95
    succeed("dfa.predict", "run", "--data", "t.csv", "--out", "p.csv")
    assert Path("p.csv").read_text().startswith("prediction_p,prediction_q\n")
    assert (np.abs(np.loadtxt("p.csv", delimiter=",", skiprows=1) - y).mean(axis=0) < [30, 0.001]).all()


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=8), st.booleans())
def test_numbers_survive_either_decimal_mark(numbers, commas):
    cells = np.array([repr(number).replace(".", "," if commas else ".") for number in [*numbers, 0.5]], object)
    assert Table("t", {"a": cells}, True).numbers("a").tolist() == [*numbers, 0.5]


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


PIXELS = np.random.default_rng(0).integers(0, 256, (40, 6, 5), np.uint8)
DIGITS = (np.arange(40) % 4 * 2 + 1).astype(np.uint8)
IDX = {"train-images.idx3-ubyte": idx_bytes(PIXELS), "train-labels-idx1-ubyte.gz": gzip.compress(idx_bytes(DIGITS))}
CIFAR = np.hstack([DIGITS[:, None], np.tile(np.repeat(np.uint8([10, 20, 30]), 1024), (40, 1))]).tobytes()


def write_files(files, folder="data"):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return folder


def as_bytes(save):
    file = io.BytesIO()
    save(file)
    return file.getvalue()


def test_idx_npz_npy_and_image_folders_give_the_same_model():
    order = np.argsort(DIGITS, kind="stable")
    x, y = PIXELS[order], DIGITS[order]
    sources = [
        write_files(
            {"train-images.idx3-ubyte": idx_bytes(x), "train-labels-idx1-ubyte.gz": gzip.compress(idx_bytes(y))}, "idx"
        ),
        write_files({"a.npz": as_bytes(lambda file: np.savez(file, x_train=np.asfortranarray(x), y_train=y[:, None]))})
        + "/a.npz",
        write_files(
            {
                "X_train.npy": as_bytes(lambda file: np.save(file, x)),
                "y_train.npy": as_bytes(lambda file: np.save(file, y)),
            },
            "npy",
        ),
        write_files(
            {
                f"train/{y[i]}/{i:02}.PNG": as_bytes(functools.partial(Image.fromarray(x[i]).save, format="png"))
                for i in range(40)
            }
            | {"train/1/._0.png": b"", "train/1/Thumbs.db": b""},
            "images",
        ),
    ]
    first, *others = (tensors(train_here(data=source, epochs=3, batch_size=5)) for source in sources)
    assert dfa.fit("idx", epochs=1).labels == [1, 3, 5, 7]
    for other in [*others, tensors(train_many(9, [{"data": "npy", "epochs": 3, "batch_size": 5}])[0])]:
        assert_identical(other, first)


def test_a_mapped_file_is_never_loaded_whole():
    inputs = np.lib.format.open_memmap("x.npy", "w+", np.float32, (3000, 100_000))  # 1.2 GB of holes
    inputs[::2, 0] = 1
    np.save("y.npy", np.arange(3000) % 2)
    assert isinstance(load(resolve({"data": "x.npy"})).train.inputs, np.memmap)
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_DATA, (1_000_000_000,) * 2)
    succeed(
        "dfa.train",
        "--data",
        "x.npy",
        "--layers",
        "none",
        "--epochs",
        1,
        "--device",
        "numpy",
        "--threads",
        1,
        "--out",
        "run",
        preexec_fn=cap,
    )
    assert summary("run")["val_accuracy"] == 1


def test_cifar_batches_and_pickles():
    train = read_source(write_files({"data_batch_1.bin": CIFAR})).train
    assert (train.inputs.shape, train.inputs[0, 5, 9].tolist(), train.targets[1]) == (
        (40, 32, 32, 3),
        [10, 20, 30],
        "cat",
    )
    with pytest.raises(DfaError, match="pickles.*binary version"):
        read_source(write_files({"data_batch_1": b"\x80\x02}"}, "pickled"))
    np.savez("objects.npz", x_train=np.array([{}, {}]), y_train=[0, 1])
    with pytest.raises(DfaError, match="never loaded"):
        read_source("objects.npz")


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_idx_round_trip(shape):
    array = np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)
    Path("file").write_bytes(idx_bytes(array))
    np.testing.assert_array_equal(read_idx(Path("file")), array)


STROKES = table(
    [[i // 3, "ab"[i // 3 % 2], i, i * i % 7, i % 5] for i in range(30)], ["stroke", "label", "t", "x", "y"]
)
WHOLE = {
    "idx": (IDX, "", {}),
    "cifar": ({"data_batch_1.bin": CIFAR[: 3073 * 4]}, "", {}),
    "npz": (
        {"a.npz": as_bytes(lambda file: np.savez_compressed(file, x_train=PIXELS[:8], y_train=DIGITS[:8]))},
        "/a.npz",
        {},
    ),
    "npy": (
        {
            "x.npy": as_bytes(lambda file: np.save(file, PIXELS[:8])),
            "y.npy": as_bytes(lambda file: np.save(file, DIGITS[:8])),
        },
        "",
        {},
    ),
    "png": (
        {f"{i}/a.png": as_bytes(functools.partial(Image.fromarray(PIXELS[i]).save, format="png")) for i in range(2)},
        "",
        {},
    ),
    "csv": ({"a.csv": table(ROWS[:12]).encode()}, "/a.csv", {}),
    "strokes": ({"a.csv": STROKES.encode()}, "/a.csv", {"strokes": "sincos"}),
}


def damaged(content, draw):
    start = draw(st.integers(0, len(content) - 1))
    return (
        content[:start]
        + draw(st.binary(max_size=6))
        + content[start + draw(st.sampled_from([0, 1, 4, len(content)])) :]
    )


@pytest.mark.parametrize("kind", WHOLE)
@settings(max_examples=50)
@given(st.data())
def test_damaged_files_load_or_are_refused(kind, data):
    files, path, flags = WHOLE[kind]
    name = data.draw(st.sampled_from(sorted(files)))
    with suppress(DfaError):
        dataset = load(resolve({"data": write_files(files | {name: damaged(files[name], data.draw)}) + path, **flags}))
        assert len(dataset.train.inputs) == len(dataset.train.targets) > 0


def test_damaged_models_predict_or_are_refused():
    dfa.fit(PIXELS, DIGITS, layers="conv2x3,pool2,3", epochs=1).save("whole.safetensors")
    whole = Path("whole.safetensors").read_bytes()

    @settings(max_examples=150)
    @given(st.integers(0, len(whole) - 1), st.sampled_from(b'019-"[e.\xff'), st.booleans())
    def check(place, byte, cut):
        Path("model.safetensors").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :] * (not cut))
        with suppress(DfaError):
            assert len(dfa.load("model.safetensors", "numpy").predict(PIXELS)) == len(PIXELS)

    check()


def test_oversized_files_are_refused_under_a_memory_cap():
    write_files(IDX | {"train-images.idx3-ubyte": struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**10, 2**10)})
    Path("huge.safetensors").write_bytes(struct.pack("<Q", 2**40) + b"{}")
    Path("wide.csv").write_text("1," * 50_000 + "1\n")
    cap = {"preexec_fn": functools.partial(resource.setrlimit, resource.RLIMIT_AS, (3 << 30,) * 2), "timeout": 30}
    assert "GiB of memory" in refuse("dfa.train", "--data", "data", **cap)
    assert "the limit is 20,000" in refuse("dfa.train", "--data", "wide.csv", **cap)
    assert "damaged" in refuse("dfa.predict", "huge.safetensors", "--data", "mnist14", **cap)


def test_downloads_are_checked_tried_on_each_mirror_and_kept(tmp_path, monkeypatch):
    def pack(file):
        with tarfile.open(fileobj=file, mode="w:gz") as tar:
            for name in "cifar-10-batches-bin/data_batch_1.bin", "../../test_batch.bin":
                tar.add(Path(write_files({"batch": CIFAR}), "batch"), name)

    archive = as_bytes(pack)
    write_files({"bad/cifar.tar.gz": b"<html>Please log in</html>", "good/cifar.tar.gz": archive}, "site")
    monkeypatch.setattr(machine, "cache_folder", lambda: tmp_path / "cache")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory="site")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def offer(*folders):
            mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{folder}/" for folder in folders)
            monkeypatch.setitem(
                downloads.DOWNLOADS,
                "cifar10",
                downloads.Download(mirrors, {"cifar.tar.gz": hashlib.md5(archive).hexdigest()}),
            )

        offer("missing", "bad")
        with pytest.raises(DfaError, match="404.*checksum is wrong.*Put cifar.tar.gz in .*cache/data/cifar10"):
            read_source("cifar10")
        assert not list(Path("cache/data/cifar10").iterdir())
        offer("bad", "good")
        assert len(read_source("cifar10").test) == 40
        server.shutdown()
    assert len(read_source("cifar10").train) == 40


def test_stroke_features():
    corner = np.array([[0, 0, 0], [90, 10, 0], [100, 10, 10]], float)
    assert Sampler("sincos", 3, "length", 2)(corner).tolist() == [0, 1, 1, 0]
    assert Sampler("coordinates", 3, "length", 2)(corner).tolist() == [0, 0, 1, 0, 1, 1]
    assert Sampler("grid", 3, "length", 2)(corner).tolist() == [0, 1 / 3, 1]
    assert Sampler("coordinates", 3, "time", 2)(corner)[2] == pytest.approx(5 / 9)


@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=8),
    st.sampled_from(["sincos", "coordinates", "grid"]),
    st.sampled_from(["time", "length"]),
)
def test_any_stroke_has_bounded_features_even_with_one_point_or_repeated_times(points, features, spacing):
    values = Sampler(features, 5, spacing, 4)(np.array(points, float))
    assert len(values) == {"sincos": 8, "coordinates": 10, "grid": 5}[features]
    assert (np.abs(values) <= 1 + 1e-12).all()


def test_another_file_may_spell_values_differently():
    rows = [[["2.0", "4.0", "more"][i % 3], ["True", "False"][i % 2], ["1.1", "1.10", "2"][i % 3]] for i in range(60)]
    encoding = loaded(table(rows, ["doors", "new", "label"]), task="classify").encoding
    assert encoding.targets.labels == ["1.1", "1.10", "2"]
    Path("new.csv").write_text("doors,new\n4,1\n,\n7,0\n")
    read = read_source("new.csv").train
    assert encoding.samples(read).inputs.tolist() == [[0, 1, 0, 0, 1], [0, 0, 0, 0, 0], [0, 0, 0, 1, 0]]
    assert read.notes == ["1 cells of 'doors' were not seen in training, such as '7'"]


@pytest.mark.parametrize(
    ("text", "header", "rows"),
    [
        ("0,1,2\n" + "0.5,0.25,1\n" * 4, True, 4),
        ("a,x,yes\na,y,no\nb,x,yes\n", False, 3),
        ("size,shade,label\na,y,no\nb,x,yes\n", True, 2),
        ("5.1,,,\n1,2,3,4\n1,2,3,4\n", False, 3),
        ("5.1,-,1,1\n1,2,3,4\n1,2,3,4\n", False, 3),
    ],
)
def test_no_row_is_lost_to_a_header_or_a_title(text, header, rows):
    Path("t.csv").write_text(text)
    read = read_source("t.csv").train
    assert (read.has_header, len(read)) == (header, rows)


def test_timestamps_and_dates_keep_their_detail():
    x = np.random.default_rng(0).normal(size=(400, 1))
    model = dfa.fit(1.7e9 + 20 * x, x[:, 0] > 0, epochs=20)
    assert model.predict(np.array([[1.7e9 + 9]])).tolist() + model.predict([[1.7e9 - 9]]).tolist() == [True, False]
    assert Table("t", {"d": np.array(["2000-01-03", "2000-01-01 12:00"], object)}, True).numbers("d").tolist() == [
        2,
        0.5,
    ]


def test_init_keeps_the_models_layers_columns_and_scaling():
    Path("a.csv").write_text(table(), encoding="utf-8")
    Path("b.csv").write_text(table([row[::-1] for row in ROWS[:20]], HEADER[::-1]), encoding="utf-8")
    first = dfa.fit("a.csv", layers=[9], activation="sigmoid", epochs=3, out="first")
    dfa.fit("b.csv", init="first", lr=0, epochs=1, out="second")
    Path("first/model.safetensors").unlink()
    np.testing.assert_array_equal(dfa.fit(resume="second", epochs=2).outputs("a.csv"), first.outputs("a.csv"))


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((PIXELS, [None, "a"] * 20), {}, "targets are missing"),
        ((PIXELS, DIGITS), {"test": "t.csv"}, "pair of arrays"),
        (("mnist14", DIGITS), {}, "its own targets"),
        ((np.zeros((40, 3, 8, 8)), DIGITS), {"layers": "conv4x3"}, "channels last"),
    ],
)
def test_misused_arguments_are_refused(arguments, options, cause):
    with pytest.raises(DfaError, match=cause):
        dfa.fit(*arguments, **options)
