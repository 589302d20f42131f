import csv
import json
import re
import shutil
from base64 import b64decode
from io import BytesIO
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from helpers import ROOT
from matplotlib.image import imread, imsave
from report_helpers import (
    LABELS,
    SVG_NAMESPACE,
    read_all_text,
    read_section,
    read_section_titles,
    read_svg_texts,
    read_verdict_box,
)

from attn_env import InputError, Study, load_study, write_long_table, write_report
from attn_env.commands.cli import main
from attn_env.figures import use_style
from attn_env.report import viewer
from attn_env.report.analysis import Analysis
from attn_env.report.annotations import Annotations
from attn_env.report.context import ReportContext
from attn_env.report.figures import gallery_figure
from attn_env.report.figures.scores import FALSE_POSITIVE_RATES, compute_roc_curve
from attn_env.report.page import MAX_DISPLAYED_COLUMNS, CaptionedFigure, Table
from attn_env.report.run import Run
from attn_env.report.writing import SECTION_BUILDERS

QUICK_TRAINING = ["--width", "4", "--updates", "2", "--looks", "most-salient"]


@pytest.fixture(scope="module")
def analysis(evaluation_directory):
    study = load_study(evaluation_directory.parent / "Zed.csv")
    return Analysis(Run(evaluation_directory), study)


@pytest.fixture
def skip_rendering(monkeypatch):
    """Build the figures without rendering them, for a test that reads none."""
    monkeypatch.setattr("attn_env.report.page.render_svg", lambda _: b"<svg/>")


def build_viewer_content(analysis, max_bytes=viewer.MAX_BYTES):
    annotations = Annotations.from_analysis(analysis, analysis.study)
    return viewer.build_viewer_content(analysis.study, analysis.screens, annotations, max_bytes)


def test_evaluation_report_starts_with_its_verdict_and_saves_every_file(evaluation_directory):
    page = evaluation_directory / "report.html"
    assert ", ".join(read_section_titles(page)) == (
        "Verdict, Measures, Time courses, Patterns, Recordings, Models, Mixture, Embedding, Data, "
        "Protocol and audit, Methods, Settings"
    )
    verdict = json.loads((evaluation_directory / "metrics.json").read_text())["verdict"]
    (_, classes), claim, *others = read_verdict_box(page)
    assert all(label in classes for label in LABELS.values())
    assert claim == ("claim", verdict.splitlines()[0])
    assert sorted(text for _, text in others) == sorted(verdict.splitlines()[1:])

    text = page.read_text("utf-8")
    assert text.count("diagnosis") == 1
    downloads = set(re.findall('download="(.*?)"', text))
    files = {path.name for path in (evaluation_directory / "report").iterdir()}
    assert files == downloads | {"occurrences.csv", "shares.csv"}
    figures = (
        "scores completion learning gallery-1 heatmaps shapes embedding-attention "
        "mixture-patterns mixture-states mixture-contributions measure-effects time-courses roc"
    )
    assert {f"{name}.svg" for name in figures.split()} <= files


def test_patterns_of_both_models_are_one_family_of_tests(evaluation_directory):
    paths = [evaluation_directory / "report" / f"{n}.csv" for n in ("patterns", "mixture-tests")]
    is_test = pl.col("among") != "random windows"
    family = pl.concat(pl.read_csv(path).filter(is_test)["p", "q"] for path in paths)
    p, q = family.sort("p").to_numpy().T
    scaled = p * len(p) / np.arange(1, len(p) + 1)
    np.testing.assert_allclose(q, [scaled[rank:].min() for rank in range(len(p))])


def test_user_text_is_escaped_in_figures_and_spreadsheets(evaluation_directory):
    directory, all_texts = evaluation_directory / "report", []
    for path in directory.glob("*.svg"):
        assert not list(ElementTree.parse(path).iter(f"{SVG_NAMESPACE}script"))
        texts = read_svg_texts(path)
        assert any(text.startswith("Simulated data.") for text in texts)
        all_texts += texts
    assert LABELS["A"] in all_texts
    cells = [
        cell
        for path in directory.glob("*.csv")
        for row in csv.reader(path.read_text("utf-8").splitlines())
        for cell in row
    ]
    assert "'=1+1" in cells
    formulas = [cell for cell in cells if cell.startswith(tuple("=+-@"))]
    assert [cell for cell in formulas if not re.fullmatch(r"-[\d.e-]+", cell)] == []


def test_report_never_mentions_an_undeclared_screen(evaluation_directory):
    text = read_all_text(evaluation_directory / "report.html")
    assert "of the data's range" in text
    assert not re.search(r"(?<!@media )screen", text, re.IGNORECASE)


def test_shared_report_has_no_names_traces_or_words(run_copy):
    private = ("Zed", "Quux", "Typical windows", 'id="viewer', "#pattern=")
    assert all(text in read_all_text(run_copy / "report.html") for text in private)
    before = (run_copy / "report.html").read_bytes()
    assert main(["report", str(run_copy), "--share"]) == 0
    files = "".join(path.read_text("utf-8") for path in (run_copy / "report-shared").iterdir())
    page = run_copy / "report-shared.html"
    shared = read_all_text(page) + re.sub(r"base64,[\w+/=\s]+", "", files)
    assert [text for text in private if text in shared] == []
    assert {"Patterns", "Mixture"} <= set(read_section_titles(page))
    assert (run_copy / "report.html").read_bytes() == before


def test_moved_run_finds_its_data_and_gives_the_same_page(run_copy):
    before = (run_copy / "report.html").read_bytes()
    (run_copy / "report.html").unlink()
    (run_copy / "report" / "gallery-9.svg").write_text("of an earlier page")
    (run_copy / "report" / "notes.txt").write_text("mine")
    assert write_report(run_copy).read_bytes() == before
    assert not (run_copy / "report" / "gallery-9.svg").exists()
    assert (run_copy / "report" / "notes.txt").read_text() == "mine"


@pytest.mark.usefixtures("skip_rendering")
def test_changed_data_is_not_drawn_and_keeps_the_existing_report(run_copy, capsys):
    data, before = run_copy.parent / "Zed.csv", (run_copy / "report.html").read_bytes()
    data.write_text(data.read_text("utf-8").replace("=1+1", "=2+2"), "utf-8")
    with pytest.raises(InputError, match=r"not what .* was made from\. So .* is left as it is"):
        write_report(run_copy)
    assert (run_copy / "report.html").read_bytes() == before
    page = write_report(run_copy, out=run_copy / "bare.html")
    assert "no patterns or recordings" in capsys.readouterr().err
    assert {"Patterns", "Recordings"}.isdisjoint(read_section_titles(page))
    assert LABELS["A"] in read_verdict_box(page)[0][1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run/jobs", "not a finished run"),
        ("run --out run/report.html", "never overwritten"),
        ("run --out page.pdf", "must end in .html"),
        ("run --models dts", "no model 'dts'; did you mean 'dts-era'"),
        ("run --subset 3D", "no subset '3D'"),
        ("run --scene Zed.csv", "Zed.csv cannot be read as an image"),
        ("run --data absent.csv", "absent.csv is not a file"),
    ],
)
def test_invalid_arguments_give_one_line(
    evaluation_directory, arguments, cause, monkeypatch, capsys
):
    monkeypatch.chdir(evaluation_directory.parent)
    assert main(["report", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("name", "corrupt", "cause"),
    [
        ("windows.csv", lambda _: "a,b\n1,2,3\n", "is damaged"),
        ("windows.csv", lambda text: text[:-9], "is truncated"),
        ("windows.csv", lambda text: "".join(text.splitlines(True)[:9]), "it has 8 rows, but"),
        ("metrics.json", lambda _: "{", "is damaged"),
        ("metrics.json", lambda text: text.replace('"subsets"', '"other"'), "subsets"),
        ("metrics.json", lambda text: text.replace('"simulated"', '"other"'), "simulated"),
        ("scores.csv", lambda _: "model\ndts-era\n", "the column 'level' is missing"),
    ],
)
@pytest.mark.usefixtures("skip_rendering")
def test_damaged_file_is_named_in_one_line_and_keeps_the_report(
    run_copy, name, corrupt, cause, capsys
):
    path = run_copy / name
    path.write_text(corrupt(path.read_text("utf-8")), "utf-8")
    before = (run_copy / "report.html").read_bytes()
    assert main(["report", str(run_copy)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{path} is damaged" in line
    assert cause in line
    assert (run_copy / "report.html").read_bytes() == before


def test_deleted_table_is_named(run_copy):
    (run_copy / "windows.csv").unlink()
    with pytest.raises(InputError, match=r"windows\.csv is missing"):
        write_report(run_copy)


def test_failed_report_keeps_the_run_and_a_training_run_tests_no_pattern(
    small_study, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_long_table(small_study, "s.csv")
    with monkeypatch.context() as patch:
        patch.setattr("attn_env.report.writing.render_report", lambda *_: 1 / 0)
        assert main(["train-agent", "--data", "s.csv", "--out", "run", *QUICK_TRAINING]) == 1
    assert "The run is saved in run, but its report failed" in capsys.readouterr().err

    imsave("scene.png", np.tile([1.0, 0, 0], (4, 4, 1)))
    assert main(["report", "run", "--scene", "scene.png"]) == 0
    assert "described, and not tested" in Path("run/report.html").read_text("utf-8")
    assert {"p", "q", "low"}.isdisjoint(pl.read_csv("run/report/patterns.csv").columns)
    embedded = re.search(r"base64,([^\"]+)", Path("run/report/heatmaps.svg").read_text("utf-8"))[1]
    assert (imread(BytesIO(b64decode(embedded)))[..., :3] == [1, 0, 0]).all(axis=2).any()
    complete_score = pl.read_csv("run/completion.csv").filter(share=1)["balanced_accuracy"].item()
    assert complete_score == Run("run").results.accuracy.balanced_accuracy


@pytest.mark.parametrize("name", ["evaluation", "agent"])
def test_stored_run_has_its_confound_warning_in_the_box_and_on_figures(name, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-1", tmp_path / "stored") / name
    assert "status" not in Run(run).table("predictions")
    _, _, (style, text), *_ = read_verdict_box(write_report(run))
    assert style == "warning"
    assert text.startswith("Length alone predicts the label")
    assert "confound" in " ".join(read_svg_texts(run / "report" / "scores.svg"))


def test_viewer_keeps_to_its_size_limit_and_reports_the_sampling(analysis):
    content, omissions = build_viewer_content(analysis)
    assert (len(content["recordings"]), omissions) == (16, [])
    max_bytes = len(json.dumps(content)) * 0.3
    content, (omission,) = build_viewer_content(analysis, max_bytes)
    recordings = content["recordings"]
    assert len(json.dumps(recordings)) <= max_bytes
    assert f"samples {len(recordings)} of 16 recordings" in omission
    assert len({recording["participant"] for recording in recordings}) == len(recordings)
    assert {recording["label"] for recording in recordings} == set(LABELS.values())


def test_viewer_gets_only_the_bytes_that_the_other_sections_leave(run_copy, monkeypatch):
    max_bytes = (run_copy / "report.html").stat().st_size - 100_000
    monkeypatch.setattr("attn_env.report.writing.MAX_PAGE_BYTES", max_bytes - 50_000)
    page = write_report(run_copy)
    assert "the viewer samples" in page.read_text("utf-8")
    assert page.stat().st_size <= max_bytes


def test_viewer_numbers_states_and_patterns_as_the_first_fit_does(analysis, monkeypatch):
    """Make fold 2 a copy of fold 1's model with reversed numbers, which must not show."""
    tables = {
        n: analysis.run.table(n, "sm2-mrs") for n in ("slices", "states", "patterns", "portraits")
    }
    number = pl.col("pattern").str.extract(r"(\d+)$").cast(int)
    reversed_pattern = pl.col("pattern").str.replace(r"\d+$", "") + (4 - number).cast(str)
    reversed_state = tables["states"]["state"].max() + 1 - pl.col("state")
    views = analysis.pattern_matches["view"].unique().to_list()
    for name in ("states", "patterns", "portraits"):
        first = tables[name].filter(fold="1")
        second = first.with_columns(fold=pl.lit("2"), pattern=reversed_pattern)
        if name == "states":
            second = second.with_columns(state=reversed_state)
        tables[name] = pl.concat([first, second])
    slices = tables["slices"]
    second = slices.filter(fold="2").with_columns(pl.col(views).neg() + 4, state=reversed_state)
    tables["slices"] = pl.concat([slices.filter(fold="1"), second])
    run = Run(analysis.run.folder)
    monkeypatch.setattr(
        run,
        "table",
        lambda name, model=None: (
            tables[name] if name in tables else analysis.run.table(name, model)
        ),
    )

    content, _ = build_viewer_content(Analysis(run, analysis.study))
    names = [pattern["name"] for pattern in content["patterns"]]
    for recording in content["recordings"]:
        expected = slices.filter(recording=recording["name"])
        assert [state for *_, state in recording["slices"]] == expected["state"].to_list()
        for (_, _, indices, _), row in zip(recording["slices"], expected.to_dicts(), strict=True):
            assert {names[i] for i in indices} == {f"{v} {row[v]}" for v in views} & set(names)


def test_fixed_margins_hold_all_text_of_every_figure(analysis):
    context = ReportContext(analysis)
    for build_section in SECTION_BUILDERS.values():
        for block in build_section(context):
            if isinstance(block, CaptionedFigure):
                with use_style():
                    content, page = block.figure.get_tightbbox(), block.figure.bbox_inches
                assert (content.min >= page.min).all(), block.name
                assert (content.max <= page.max).all(), block.name


def test_pattern_links_to_its_most_typical_window(analysis):
    signatures = analysis.signatures
    patterns = {p["name"]: p for p in build_viewer_content(analysis)[0]["patterns"]}
    pattern = patterns["gaze path 1"]
    rows = signatures.find_rows("gaze path 1", pattern["favours"])
    distances = signatures.patterns["gaze path 1"][0].centroid_distances[rows]
    window = signatures.windows.row(int(rows[distances.argmin()]), named=True)
    middle = pytest.approx((window["start"] + window["end"]) / 2)
    assert pattern["example"] == {"recording": window["recording"], "time": middle}


def test_roc_curve_has_the_area_that_the_scores_report(analysis):
    for row in analysis.run.table("scores").filter(level="recording").iter_rows(named=True):
        curve = compute_roc_curve(analysis.run.table("predictions", row["model"]))
        assert np.trapezoid(curve, FALSE_POSITIVE_RATES) == pytest.approx(row["auc"], abs=0.003)


def test_methods_paragraph_has_the_lengths_folds_tests_versions_and_references(analysis):
    page = analysis.run.folder / "report.html"
    (paragraph,) = (text for style, text in read_section(page, "Methods") if style == "plain")
    references = [text for style, text in read_section(page, "Methods")[2:]]
    for expected in (
        "16 simulated recordings",
        "bins of 0.1 s, tiles of 6 s and windows of 1 s",
        "sm2-mrs used slices of ",
        "2-fold cross-validation over participants",
        "19 permutations of the labels between participants",
        f"numpy {np.__version__}",
    ):
        assert expected in paragraph
    citations = re.findall(r"([A-Z]\w+)(?: and \w+| et al\.)?,? \(?((?:19|20)\d\d)\)", paragraph)
    assert len(citations) >= 5
    for author, year in citations:
        assert any(text.startswith(author) and year in text for text in references), author


def test_unknown_pattern_or_incomplete_study_raises(analysis):
    with pytest.raises(InputError, match="did you mean 'gaze path 1'"):
        gallery_figure(analysis.signatures, ["gaze pth 1"])
    with pytest.raises(InputError, match="lacks the recordings"):
        _ = Analysis(analysis.run, Study(analysis.study[1:])).table


def test_wide_table_is_split_into_groups_that_repeat_the_keys():
    columns = [f"c{index}" for index in range(25)]
    data = pl.DataFrame({"model": "m", "blank": None, **dict.fromkeys(columns, 1)})
    groups = Table("name", "title", data).column_groups
    assert max(map(len, groups)) == MAX_DISPLAYED_COLUMNS
    assert {group[0] for group in groups} == {"model"}
    assert [column for group in groups for column in group[1:]] == columns
