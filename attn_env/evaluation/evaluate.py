"""Score models on the same folds as resumable jobs, and audit the scores."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from ..data.splits import RANDOM_SPLITS
from ..data.study import Study
from ..errors import InputError, prefix_errors, validate_path_encoding
from ..formatting import format_count
from ..measures.time_courses import find_onsets
from ..models.reference import RIDGE
from ..options import validate_settings
from ..readers.folds import make_folds
from ..registry import Registry
from ..sources import Data, load_study
from .auditing import make_audit_jobs, run_audits
from .candidates import Candidate, Models, build_candidates
from .checks import validate_findings
from .fitting import COMPLETION_FRACTIONS
from .jobs import Job, JobStore
from .measuring import SubsetMeasures, measure_subset
from .outputs import Evaluation, EvaluationConfig
from .protocol import EvaluationProtocol
from .provenance import compute_checksum, hash_json, matches_checksum
from .results import SubsetResults
from .run_directory import add_resume_hint, claim_run_directory
from .schema import METRICS_FILE, Audit, JobFailure, read_run
from .subsets import Subset, make_subsets
from .summary import describe_data, format_summary
from .workers import open_executor, run_and_store

MAX_JOBS = 100_000
EXTENDABLE_OPTIONS = ("repeats", "subsets", "measures", "align_to")


def evaluate(
    data: Data | None = None,
    models: Models = (),
    *,
    test: Data | None = None,
    settings: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    out: str | Path | None = None,
    resume: str | Path | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    confirm_time_unit: bool = False,
    verbose: bool = False,
    **protocol: Any,
) -> Evaluation:
    """Score models on the same folds, audit the scores, and store the results as a run.

    :param data: what ``load_study`` accepts; by default the resumed run's, or else ``maze-sim``
    :param models: registered names, or a mapping from names to unfitted models
    :param test: recordings to test on instead of folds
    :param settings: parameters of the named models, as ``{"width": 8, "sm2-mrs.states": 3}``
    :param sweep: values to try for such parameters, one parameter at a time
    :param out: the directory to create; by default a new one under ``runs/``
    :param resume: a run to continue or extend; its stored jobs are reused if still valid
    :param jobs: the number of local processes; -1 for one per core. By default one per core, up
        to 5 and as memory allows, but 1 for models or parts that only this process knows.
    :param scheduler: the address of a Dask scheduler to use instead
    :param confirm_time_unit: accept a clock so slow that it seems to be in milliseconds
    :param verbose: whether to print progress, the scores and the verdict
    :param protocol: the fields of :class:`EvaluationProtocol`
    """
    if resume and out:
        raise InputError("--resume continues in the run's own directory, so it takes no --out.")
    stored = EvaluationConfig.load(Path(resume)) if resume else None
    if stored:
        protocol = stored.protocol.model_dump() | protocol
        confirm_time_unit = confirm_time_unit or stored.confirm_time_unit
    options = validate_settings(EvaluationProtocol, **protocol)
    stored_specs = stored.models if stored else None
    candidates = build_candidates(models, settings or {}, sweep or {}, options, stored_specs)
    data, test = _resolve_sources(data, test, stored)
    data_name, test_name = (str(d) if isinstance(d, str | Path) else None for d in (data, test))
    validate_path_encoding(data_name, test_name)
    path = resume or out
    if jobs is None and (Registry.has_registrations or not all(c.spec for c in candidates)):
        jobs = 1

    with (
        claim_run_directory(Path(path) if path else None, "evaluate", bool(resume)) as directory,
        open_executor(jobs, scheduler) as execute,
    ):
        study, test_study = load_study(data), None if test is None else load_study(test)
        if stored:
            _validate_resume(stored, options, study, test_study, directory)
        with prefix_errors(data_name) if data_name else nullcontext():
            subsets = make_subsets(study, test_study, options, [c.estimator for c in candidates])
            for subset in subsets:
                validate_findings(subset.findings, confirm_time_unit)
                if options.align_to:
                    # A missing marker raises here, before any model is fitted.
                    find_onsets(subset.study, options.align_to)
        store = JobStore(directory)
        restored = _restore_candidates(candidates, stored, directory)
        # A finished run keeps its stored parameters only if it then needs no new job.
        for option in filter(None, [restored, candidates]):
            candidates, results = option, _make_results(subsets, option, options, store)
            all_jobs = [job for subset_results in results for job in subset_results.jobs]
            if not (pending_jobs := _find_pending_jobs(all_jobs, store)):
                break

        # A run of attn-env 0.1.0 keeps its weaker checksum for as long as it keeps its jobs.
        config = EvaluationConfig(
            data=data_name,
            test=test_name,
            checksum=(
                stored.checksum
                if stored and not pending_jobs
                else compute_checksum(study, test_study)
            ),
            split_checksum=_compute_split_checksum(study, options),
            confirm_time_unit=confirm_time_unit,
            protocol=options,
            models=[candidate.spec for candidate in candidates if candidate.spec],
        )
        config.save(directory)
        if verbose:
            print(describe_data(config, subsets, study))
            print(_describe_jobs(all_jobs, pending_jobs, store), flush=True)

        with add_resume_hint(directory, "evaluate"):
            errors = run_and_store(pending_jobs, execute, store, "Evaluating", verbose)
            failures = _list_failures(pending_jobs, errors)
            audits, measures = _analyze_results(results, candidates, options)
            evaluation = Evaluation(
                directory, config, candidates, results, audits, failures, measures
            )
            evaluation.save()
    if verbose:
        print(f"\n{format_summary(evaluation)}\n", flush=True)
    return evaluation


def _resolve_sources(
    data: Data | None, test: Data | None, stored: EvaluationConfig | None
) -> tuple[Data, Data | None]:
    """Return ``data`` and ``test``, with defaults from the resumed run."""
    if stored is None:
        return ("maze-sim" if data is None else data), test
    data = stored.data if data is None else data
    if data is None:
        raise InputError("That run's study was passed as an object, so pass it again.")
    return data, (stored.test if test is None else test)


def _compute_split_checksum(study: Study, protocol: EvaluationProtocol) -> str | None:
    if protocol.split in RANDOM_SPLITS:
        return None
    return hash_json({f.name: f.test.tolist() for f in make_folds(study, protocol.split)})


def _validate_resume(
    stored: EvaluationConfig,
    protocol: EvaluationProtocol,
    study: Study,
    test: Study | None,
    directory: Path,
) -> None:
    """Raise if the data, the protocol or the split file differs from that of ``stored``."""
    if not matches_checksum(stored.checksum, study, test):
        raise InputError(f"The data is not what {directory} was made from. Start a new run.")
    for name, value in stored.protocol:
        if name not in EXTENDABLE_OPTIONS and value != getattr(protocol, name):
            flag = "--" + name.replace("_", "-")
            raise InputError(
                f"{directory} has {flag} {value}, which cannot change. Start a new run."
            )
    if stored.split_checksum not in (None, _compute_split_checksum(study, protocol)):
        raise InputError(
            f"The split file {protocol.split} has changed since {directory} was made. "
            "Start a new run."
        )


def _analyze_results(
    results: Sequence[SubsetResults], candidates: Sequence[Candidate], protocol: EvaluationProtocol
) -> tuple[dict[str, Audit], dict[str, SubsetMeasures]]:
    """Return the audit and the measures of each subset, as far as ``protocol`` asks for them."""
    audits, measures = {}, {}
    with threadpool_limits(1):
        if protocol.audit:
            audits = run_audits(results, _get_permutation_model(candidates, protocol), protocol)
        for subset_results in results if protocol.measures else ():
            name = subset_results.subset.name
            measures[name] = measure_subset(subset_results, audits.get(name), protocol)
    return audits, measures


def _get_permutation_model(
    candidates: Sequence[Candidate], protocol: EvaluationProtocol
) -> Candidate:
    return next(c for c in candidates if c.name == protocol.permutation_model)


def _make_results(
    subsets: Sequence[Subset],
    candidates: Sequence[Candidate],
    protocol: EvaluationProtocol,
    store: JobStore,
) -> list[SubsetResults]:
    """Return each subset with all of its jobs; raise beforehand if there would be too many."""
    job_count = len(candidates) * sum(len(subset.folds) for subset in subsets)
    if protocol.audit and protocol.permutation_model != RIDGE:
        job_count += protocol.permutation_count * protocol.folds * len(subsets)
    if job_count > MAX_JOBS:
        raise InputError(f"That makes {job_count:,} jobs; the limit is {MAX_JOBS:,}.")
    fractions = COMPLETION_FRACTIONS if protocol.completion else ()
    results = []
    for subset in subsets:
        jobs = []
        for candidate in candidates:
            for repeat, fold in subset.folds:
                seed = protocol.seed + repeat - 1
                jobs.append(
                    Job(
                        candidate,
                        subset.name,
                        subset.study,
                        fold,
                        repeat,
                        seed,
                        fractions=fractions,
                    )
                )
        if protocol.audit:
            permutation_model = _get_permutation_model(candidates, protocol)
            jobs += list(make_audit_jobs(subset, jobs, permutation_model, protocol))
        results.append(SubsetResults(subset, jobs, store, protocol.subgroup_columns))
    return results


def _restore_candidates(
    candidates: list[Candidate], stored: EvaluationConfig | None, directory: Path
) -> list[Candidate] | None:
    """Return ``candidates`` with the parameters of a finished run, or None if they have these.

    A job's key includes the model's defaults, and those of attn-env 0.1.0 were different.
    """
    if not stored or not (directory / METRICS_FILE).is_file():
        return None
    parameters = read_run(directory).options["settings"]
    restored = [
        replace(c, stored_parameters=parameters.get(c.name)) if c.spec in stored.models else c
        for c in candidates
    ]
    pairs = zip(candidates, restored, strict=True)
    return (
        restored if any(a.export_parameters() != b.export_parameters() for a, b in pairs) else None
    )


def _find_pending_jobs(jobs: Sequence[Job], store: JobStore) -> list[Job]:
    """Return the jobs that are not stored, or that other software has fitted.

    Jobs of attn-env 0.1.0 record no software. A complete set of them is kept as the record of
    that run, but they are never combined with new jobs.
    """
    software = {job.key: store.read_metadata(job.key).software for job in jobs if job.key in store}
    if all(job.key in software for job in jobs) and not any(software.values()):
        return []
    return [job for job in jobs if software.get(job.key) != job.candidate.software]


def _describe_jobs(jobs: Sequence[Job], pending_jobs: Sequence[Job], store: JobStore) -> str:
    text = f"{format_count(len(pending_jobs), 'job')} to do of {len(jobs):,}"
    text += f", in {store.run_directory}"
    if stale_count := sum(job.key in store for job in pending_jobs):
        text += (
            f"\n  Refitting {format_count(stale_count, 'stored job')}: attn-env, a library, "
            "the model's code or its backbone has changed."
        )
    return text


def _list_failures(jobs: Sequence[Job], errors: Mapping[str, str]) -> list[JobFailure]:
    return [
        JobFailure(
            model=job.candidate.name,
            subset=job.subset,
            repeat=job.repeat,
            fold=job.fold.name,
            purpose=job.purpose.value,
            error=errors[key],
        )
        for key, job in {job.key: job for job in jobs}.items()
        if key in errors
    ]
