"""Stored jobs: resuming, failures, and identical results on every executor."""

import errno
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from evaluation_helpers import (
    NearestLevel,
    get_values,
    make_gaze_study,
    make_level_study,
    replace_stream,
)
from helpers import ROOT
from polars.testing import assert_frame_equal

from agents import DTSERAClassifier
from attn_env import InputError, evaluate, write_long_table
from attn_env.commands.cli import main
from attn_env.evaluation import provenance, workers
from attn_env.registry import Registry

STUDY = make_level_study(effect=1)
PROTOCOL = {"folds": 3, "audit": False, "completion": False}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    models = {"stable": NearestLevel(), "faulty": NearestLevel()}
    return evaluate(STUDY, models, out=tmp_path_factory.mktemp("run"), **PROTOCOL)


@pytest.fixture
def run(tmp_path):
    """Start or resume an evaluation, and inject these faults in turn into one of its six jobs."""
    (directory := tmp_path / "faults").mkdir()
    models = {"stable": NearestLevel(), "faulty": NearestLevel(fault_directory=str(directory))}

    def run_with_faults(*faults, **options):
        for index, name in enumerate(faults):
            (directory / f"{name}.{index}").touch()
        keyword = "resume" if (tmp_path / "run").exists() else "out"
        result = evaluate(STUDY, models, **{keyword: tmp_path / "run"}, **PROTOCOL | options)
        assert not list(directory.iterdir())
        return result

    return run_with_faults


def get_job_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("run/jobs/*/job.json")}


def assert_same_results(actual, expected):
    assert not actual.failures
    for name in ("predictions", "scores", "comparisons"):
        assert_frame_equal(actual.table(name), expected.table(name), check_exact=True)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_interrupted_run_resumes_from_stored_jobs(run, expected, tmp_path):
    with pytest.raises(KeyboardInterrupt) as interrupt:
        run("interrupt")
    assert "--resume" in interrupt.value.__notes__[0]
    before = get_job_times(tmp_path)
    assert 3 <= len(before) < 6
    assert not (tmp_path / "run" / "metrics.json").exists()
    assert_same_results(run(), expected)
    assert before.items() < get_job_times(tmp_path).items()


def test_failed_job_keeps_other_jobs_and_omits_its_model(run, expected, tmp_path):
    result = run("raise")
    (failure,) = result.failures
    assert failure.model == "faulty"
    assert failure.error.startswith("RuntimeError('injected')")
    assert len(get_job_times(tmp_path)) == 5
    assert set(result.table("scores")["model"]) == {"stable"}
    assert_same_results(run(), expected)


def test_resume_adds_repeats_and_refuses_other_changes(run, tmp_path):
    run()
    before = get_job_times(tmp_path)
    assert run(repeats=2).table("folds")["seed"].to_list() == [0, 0, 0, 1, 1, 1] * 2
    assert before.items() < get_job_times(tmp_path).items()
    with pytest.raises(InputError, match="--seed 0, which cannot change"):
        run(seed=1)
    with pytest.raises(InputError, match="The data is not what"):
        evaluate(make_level_study(effect=2), resume=tmp_path / "run")
    assert (tmp_path / "run" / "metrics.json").is_file()


@pytest.mark.parametrize(
    "get_changes",
    [
        lambda stream: {"values": stream.values[:, ::-1]},
        lambda stream: {"channels": ("y", "x")},
        lambda stream: {"values": np.roll(stream.values, -1, axis=0)},
        lambda stream: {"time": stream.time**2 / stream.time[-1]},
    ],
    ids=["swapped columns", "swapped names", "missing position", "inner timestamps"],
)
def test_resume_refuses_data_with_same_values_per_channel(get_changes, tmp_path):
    study = list(make_gaze_study())
    get_values(study[0])[0] = np.nan
    evaluate(study, "fast-ridge", out=tmp_path / "run", **PROTOCOL)
    study[0] = replace_stream(study[0], **get_changes(study[0].streams["m"]))
    with pytest.raises(InputError, match="The data is not what"):
        evaluate(study, resume=tmp_path / "run")


def test_resume_refuses_edited_split_file(run, tmp_path):
    (path := tmp_path / "split.csv").write_text("fold,recording\n1,p0/0\n1,p1/0\n")
    run(split=str(path), folds=5)
    path.write_text("fold,recording\r\n1,p1/0\r\n1,p0/0\r\n")
    assert sorted(set(run(folds=5).table("predictions")["recording"])) == ["p0/0", "p1/0"]
    path.write_text("fold,recording\n1,p2/0\n1,p1/0\n")
    with pytest.raises(InputError, match=r"split\.csv has changed"):
        run(folds=5)


def test_resume_refits_after_library_upgrade(run, expected, tmp_path, monkeypatch, capsys):
    run()
    before = get_job_times(tmp_path)
    monkeypatch.setattr(provenance, "version", lambda n: "99" if n == "numpy" else version(n))
    assert_same_results(run(verbose=True), expected)
    assert "Refitting 6 stored jobs" in capsys.readouterr().out
    after = get_job_times(tmp_path)
    assert after.keys() == before.keys()
    assert not after.items() & before.items()


def test_software_checksum_covers_source_of_attn_env(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "hash_source", provenance.hash_source.__wrapped__)
    monkeypatch.setattr("attn_env.__path__", [str(tmp_path)])
    checksums = []
    for source in ("x = 1", "x = 2", "x = 1"):
        (tmp_path / "module.py").write_text(source)
        checksums.append(provenance.compute_software_checksum(NearestLevel()))
    assert checksums[0] == checksums[2] != checksums[1]


def test_software_checksum_covers_backbone_weights(tmp_path):
    model, checksums = DTSERAClassifier(backbone=str(tmp_path)), set()
    for weights in (b"first", b"second"):
        (tmp_path / "weights.safetensors").write_bytes(weights)
        checksums.add(provenance.compute_software_checksum(model))
    assert len(checksums) == 2


@pytest.mark.parametrize("file_name", ["predictions.parquet", "job.json"])
def test_damaged_job_is_named(run, tmp_path, file_name):
    run()
    path = next(tmp_path.glob(f"run/jobs/*/{file_name}"))
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(InputError, match=f"{path.parent.name}.* is damaged"):
        run()


@pytest.mark.usefixtures("skip_figures")
def test_full_disk_is_one_line_and_run_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_long_table(STUDY, "study.csv")
    with monkeypatch.context() as patch:
        error = OSError(errno.ENOSPC, "No space left on device")
        patch.setattr(Path, "write_bytes", Mock(side_effect=error))
        assert (
            main(["evaluate", "--data", "study.csv", "--models", "fast-ridge", "--out", "a"]) == 1
        )
    progress_bar, message = capsys.readouterr().err.splitlines()
    assert progress_bar.startswith("Evaluating")
    assert "No space left on device" in message
    assert message.endswith("--resume a")
    assert main(["evaluate", "--resume", "a"]) == 0


def test_two_processes_give_same_results(run, expected):
    assert_same_results(run(jobs=2), expected)


@pytest.mark.parametrize(
    ("core_count", "free_gigabytes", "expected_count"),
    [(2, 64, 2), (64, 512, 5), (64, 10, 3), (8, 1, 1)],
)
def test_default_process_count_is_bounded(monkeypatch, core_count, free_gigabytes, expected_count):
    monkeypatch.setattr(workers, "cpu_count", lambda: core_count)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: Mock(available=free_gigabytes * 2**30))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: Mock(rss=2**30))
    assert workers.choose_process_count() == expected_count


@pytest.mark.parametrize("case", ["named", "object", "registered"])
def test_default_uses_workers_unless_they_lack_the_model(case, tmp_path, monkeypatch):
    monkeypatch.setattr(Registry, "has_registrations", False)
    monkeypatch.setattr(workers, "choose_process_count", lambda: 3)
    monkeypatch.setattr(workers, "_execute_locally", execute := Mock(side_effect=KeyboardInterrupt))
    if case == "registered":
        Registry("encoder", "none").register("custom", object())
    models = {"nearest": NearestLevel()} if case == "object" else "fast-ridge"
    with pytest.raises(KeyboardInterrupt):
        evaluate(STUDY, models, out=tmp_path / "run", **PROTOCOL)
    assert execute.call_args.args[0] == (3 if case == "named" else 1)


@pytest.mark.skipif(sys.platform == "win32", reason="workers detect a dead parent on POSIX only")
def test_workers_exit_when_parent_is_killed(tmp_path):
    (fault := tmp_path / "faults" / "hang").parent.mkdir()
    fault.touch()
    script = (
        "import sys, attn_env, evaluation_helpers as h;"
        "models = {'nearest': h.NearestLevel(fault_directory=sys.argv[1])};"
        "attn_env.evaluate(h.make_level_study(), models, out=sys.argv[2], jobs=2, audit=False)"
    )
    command = [sys.executable, "-c", script, fault.parent, tmp_path / "run"]
    with subprocess.Popen(command, cwd=ROOT / "tests", stderr=subprocess.DEVNULL) as parent:
        try:
            wait_until(lambda: not fault.exists())
            children = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    assert len(children) >= 2

    def has_exited(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, children)))


def test_cluster_gives_same_results_after_worker_is_killed(run, expected):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False, "allowed_failures": 1},
    ) as cluster:
        # Dask retries after the first death, and abandons the job after the second.
        assert_same_results(run("die", "die", scheduler=cluster.scheduler_address), expected)
