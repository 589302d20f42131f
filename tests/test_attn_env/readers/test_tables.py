"""File types, and reading in batches."""

import csv
import gzip
import io
import random
import tracemalloc
import wave
from collections import Counter
from datetime import datetime, timedelta

import numpy as np
import pandas
import polars as pl
import pytest
import xlsxwriter
from helpers import assert_same_study, property_test
from hypothesis import given
from hypothesis import strategies as st

from attn_env import InputError, load_study, study_from_frame
from attn_env.readers.config.rows import RowGroups
from attn_env.readers.tables import columns, decoding, delimited, table

FRAME = pl.DataFrame(
    {
        "recording": ["007", "007", "007", "NA", "NA"],
        "participant": [1, 1, 1, 2, 2],
        "label": ["a", "a", "a", "b", "b"],
        "time": [0.0, 0.5, 1.25, 0.0, 0.5],
        "gaze.x": [1 / 3, None, 1e-12, 4.0, -5.0],
        "speech.token": ["null", None, "x, y", "007", None],
    }
)


@pytest.fixture
def expected_study(tmp_path):
    FRAME.write_csv(tmp_path / "clean.csv")
    return load_study(tmp_path / "clean.csv")


def write_workbook(path, frame=FRAME):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Read me")
        sheet = workbook.add_worksheet("Data")
        sheet.write(0, 1, "Our study")
        for number, row in enumerate([frame.columns, *frame.rows()], 2):
            sheet.write_row(number, 1, row)


WRITERS = {
    "t.tsv.gz": lambda p: p.write_bytes(gzip.compress(FRAME.write_csv(separator="\t").encode())),
    "t.parquet": FRAME.write_parquet,
    "t.XLSX": write_workbook,
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_types_give_the_same_study(name, expected_study, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_same_study(load_study(tmp_path / name), expected_study)


@pytest.mark.parametrize("name", [*WRITERS, "t.wav", "t.ts"])
def test_truncated_or_empty_file_error_names_the_file(name, tmp_path):
    path = tmp_path / name
    WRITERS.get(name, lambda p: p.write_bytes(bytes(range(256))))(path)
    for content in (path.read_bytes()[:-20], b""):
        path.write_bytes(content)
        with pytest.raises(InputError, match=name):
            load_study(path)


def test_workbook_reports_row_numbers_and_unread_sheets(tmp_path):
    write_workbook(tmp_path / "t.xlsx")
    locations = [entry.locations[0] for entry in load_study(tmp_path / "t.xlsx").left_out]
    assert [location.rpartition("t.xlsx, ")[2] for location in locations] == [
        "sheet Notes",
        "rows 1-2",
    ]
    invalid_frame = FRAME.with_columns(pl.Series("gaze.x", ["1", "2", "x", "4", "5"]))
    write_workbook(tmp_path / "u.xlsx", invalid_frame)
    with pytest.raises(InputError, match=r"u\.xlsx, row 6, column gaze\.x: 'x' is not a number"):
        load_study(tmp_path / "u.xlsx")


def test_oversized_sheet_dimension_is_rejected(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write("A1", "recording")
        sheet.write("ZZ100000", 1)
    with pytest.raises(InputError, match=r"t\.xlsx has a sheet that reaches ZZ100000"):
        load_study(tmp_path / "t.xlsx")


def convert_times(convert):
    return FRAME.with_columns(pl.Series("time", [convert(seconds) for seconds in FRAME["time"]]))


DATETIME_FRAME = convert_times(
    lambda seconds: datetime(2026, 3, 4, 12) + timedelta(seconds=seconds)
)
FRAMES = {
    "polars": FRAME,
    "categories": FRAME.with_columns(pl.col("label").cast(pl.Categorical)),
    "dates": DATETIME_FRAME,
    "times": DATETIME_FRAME.with_columns(pl.col("time").dt.time()),
    "durations": convert_times(lambda seconds: timedelta(seconds=seconds)),
    "whole floats": FRAME.with_columns(pl.col("participant").cast(pl.Float64)),
    "pandas": pandas.DataFrame(FRAME.to_dict(as_series=False)),
    "pandas dates": pandas.DataFrame(DATETIME_FRAME.to_dict(as_series=False)),
    "pandas index": pandas.DataFrame(FRAME.to_dict(as_series=False)).set_index("recording"),
    "pandas nullable": pandas.DataFrame(FRAME.to_dict(as_series=False)).convert_dtypes(),
}


@pytest.mark.parametrize("variant", FRAMES)
def test_dataframe_variants_give_the_same_study(variant, expected_study):
    assert_same_study(study_from_frame(FRAMES[variant]), expected_study)


def test_dataframe_accepts_source_settings_and_is_not_mutated():
    frame = pandas.DataFrame({"who": ["a", "a", "b"], "ms": [20.0, 10, 0], "y": [1.0, 2, 3]})
    before = frame.copy()
    settings = {"time": "ms", "time_unit": "ms", "facts": {"participant": "who"}}
    modalities = {"pen": {"channels": ["y"], "y_axis": "down"}}
    first, _ = study_from_frame(frame, labelled=False, modalities=modalities, **settings)
    assert first.streams["pen"].time.tolist() == [0.01, 0.02]
    assert first.streams["pen"].values.tolist() == [[-2], [-1]]
    assert frame.equals(before)
    with pytest.raises(InputError, match=r"dataframe, row 2, column gaze\.x: 'inf' is infinite"):
        study_from_frame(FRAME.with_columns(pl.Series("gaze.x", [0.0, 0, np.inf, 0, 0])))


def test_wav_keeps_rate_and_channels(load_config, tmp_path):
    samples = np.array([[0, 16384], [-32768, 1], [8, -8]], dtype="<i2")
    for name, rate in (("a", 8000), ("b", 4000)):
        with wave.open(str(tmp_path / f"{name}.wav"), "wb") as file:
            file.setparams((2, 2, rate, 0, "NONE", ""))
            file.writeframes(samples.tobytes())
    a, b = (r.streams["sound"] for r in load_config('[[source]]\nfiles = "*.wav"', {}))
    assert a.values.tolist() == b.values.tolist() == (samples / 32768).tolist()
    assert (a.channels, a.time[2], b.time[2]) == (("1", "2"), 2 / 8000, 2 / 4000)


CELLS = st.tuples(
    st.sampled_from(["a", "007", "7", "NA", 'é, "é"', "two\nlines"]),
    st.none() | st.floats(-1e6, 1e6),
    st.sampled_from(["", "null", "Word", "word", "x;y"]),
)


@property_test
@given(
    st.lists(CELLS, min_size=1, max_size=60),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
    st.randoms(use_true_random=False),
)
def test_small_blocks_round_trip_values_and_tokens(
    tmp_path_factory, cells, separator, encoding, line_end, rng
):
    rows = [(name, time, value, word) for time, (name, value, word) in enumerate(cells)]
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=separator, lineterminator=line_end)
    writer.writerow(["recording", "time", "m.x", "m.token"])
    writer.writerows(rows[:: rng.choice([1, -1])])
    path = tmp_path_factory.mktemp("batches") / "t.csv"
    path.write_bytes(buffer.getvalue().encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "HEAD_SIZE", 100)
        patch.setattr(decoding, "BLOCK_SIZE", 2 * rng.randint(40, 200))
        study = load_study(path, labelled=False)
    assert study.names == sorted({row[0] for row in rows})
    for recording in study:
        expected_rows = [row for row in rows if row[0] == recording.name]
        stream, tokens = recording.streams["m"], recording.tokens["m"]
        assert [*zip(stream.time, stream.values[:, 0], strict=True)] == [
            (time, value) for _, time, value, _ in expected_rows if value is not None
        ]
        assert [*zip(tokens.time, tokens.words, strict=True)] == [
            (time, word) for _, time, _, word in expected_rows if word
        ]


def test_later_blocks_keep_line_numbers_and_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_SIZE", 4096)
    rows = ["recording,g.x", *(f"r,{n}" for n in range(9000)), "René,1"]
    (tmp_path / "t.csv").write_bytes("\n".join(rows).encode("cp1252"))
    assert load_study(tmp_path / "t.csv", labelled=False).names == ["René", "r"]
    for cell, cause in (("x", "column g.x: 'x' is not"), ("1,2", "3 cells under a header of 2")):
        rows[7000] = f"r,{cell}"
        (tmp_path / "t.csv").write_text("\n".join(rows))
        with pytest.raises(InputError, match=f"line 7001.*{cause}"):
            load_study(tmp_path / "t.csv", labelled=False)


@pytest.mark.parametrize(
    ("module", "limit", "name"),
    [(decoding, "MAX_BYTES", "t.csv.gz"), (table, "MAX_CELLS", "t.csv")],
)
def test_table_over_a_size_limit_is_rejected(module, limit, name, write_files, monkeypatch):
    monkeypatch.setattr(module, limit, 5000)
    with pytest.raises(InputError, match=f"{name} .* the limit"):
        load_study(write_files({name: "recording,label,g.x\n" + "a,b,1\n" * 9000}) / name)


@pytest.mark.parametrize("slot_count", [2, 2**16])
@pytest.mark.parametrize("run_length", [1, 9])
def test_text_codes_survive_hash_table_collisions(slot_count, run_length, monkeypatch):
    monkeypatch.setattr(columns, "MAX_SLOT_COUNT", slot_count)
    words = [None, "", " w1", *(f"w{index}" for index in range(400))]
    cells = [cell for cell in random.Random(0).choices(words, k=900) for _ in range(run_length)]
    encoder = columns._TextEncoder()
    for batch in (cells[:100], [], cells[100:]):
        encoder.append(pl.Series(batch, dtype=pl.String))
    codes, values, counts = encoder.build_column()
    expected = [(cell or "").strip() for cell in cells]
    assert [values[code] for code in codes] == expected
    assert counts == Counter(expected)


@pytest.mark.parametrize("offsets", [[0], [0, 1.7e9], [-1e300, 0, 1e300]])
def test_sort_by_time_equals_stable_sort_of_each_group(offsets):
    rng = np.random.default_rng(0)
    time = rng.choice(offsets, 500) + rng.integers(100, size=500) * rng.choice([1, 1e-15], 500)
    groups = RowGroups(rng.permutation(500), np.array([0, 0, 1, 200, 200, 500, 500]))
    sorted_groups, sorted_time = groups.sort_by_time(time)
    order = np.lexsort([time, groups.get_group_index(np.arange(500))])
    np.testing.assert_array_equal(sorted_groups.rows, groups.rows[order])
    np.testing.assert_array_equal(sorted_time, time[order])


@pytest.mark.parametrize("shuffled", [False, True])
def test_peak_memory_is_under_twice_the_values(shuffled, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_SIZE", 2**17)
    rows = [f"r{n // 2000:03},c,{n % 2000:04},1.5,2.5,3.5,4.5" for n in range(200_000)]
    if shuffled:
        random.Random(0).shuffle(rows)
    (tmp_path / "t.csv").write_text("\n".join(["recording,label,time,g.a,g.b,g.c,g.d", *rows]))
    load_study(tmp_path / "t.csv")
    tracemalloc.start()
    try:
        load_study(tmp_path / "t.csv")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * len(rows) * 5 * 8
