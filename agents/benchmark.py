"""``attn-env benchmark``."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import tyro
from pydantic import BaseModel

from attn_env.commands.evaluate import WorkerOptions
from attn_env.env.registration import GLIMPSE_TASKS, STUDY_TASK, TASKS
from attn_env.errors import InputError
from attn_env.formatting import format_count
from attn_env.options import parse_sweeps
from attn_env.registry import Registry

from .command import parse_hyperparameters

if TYPE_CHECKING:
    import polars as pl

    from attn_env.benchmarking.runs import BenchmarkJob, BenchmarkTask

OPTIONS_FILE = "benchmark.json"
MAX_PRINTED_FAILURES = 10


class BenchmarkOptions(BaseModel, extra="forbid"):
    """What to compare."""

    envs: tuple[str, ...] = ()
    """Env ids, also as module:Id. By default the four simulated glimpse tasks, or with --data
    Glimpse-v0."""
    algos: tuple[str, ...] = ("ppo",)
    """Algorithms as for train-agent, also as module:Class; ppo/mlp selects SB3's stock policy.
    With none, only the controls run."""
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each algorithm and control is trained once per seed."""
    timesteps: int | None = None
    """The env steps of every algorithm; by default train-agent's on a glimpse env."""
    data: str | None = None
    """A study to run the envs on, as for train-agent."""
    test: str | None = None
    """Data to test on instead of a fifth of the participants."""
    env_set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE ...")] = ()
    """Arguments of every env, such as cost=0.01 difficulty.noise=0.3."""
    env_sweep: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=A,B,C ...")] = ()
    """Values of an env's argument to try, one argument at a time, such as max_glimpses=2,4,8."""


@dataclass
class Benchmark:
    """Compare algorithms on envs at equal steps, beside controls and upper bounds."""

    options: tyro.conf.OmitArgPrefixes[BenchmarkOptions] = field(default_factory=BenchmarkOptions)
    out: Path | None = None
    """The directory to create; by default a new one under runs/."""
    resume: Path | None = None
    """A run to continue, or to extend with --envs, --algos or --seeds."""
    worker: tyro.conf.OmitArgPrefixes[WorkerOptions] = field(default_factory=WorkerOptions)

    def defaults(self) -> Self:
        """Return the values that the flags override: the options of the resumed run."""
        if self.resume is None:
            return type(self)()
        from attn_env.storage.bundle import wrap_load_errors

        if not (path := self.resume / OPTIONS_FILE).is_file():
            raise InputError(f"{self.resume} is not a run of benchmark: it has no {path.name}.")
        with wrap_load_errors(path):
            options = BenchmarkOptions.model_validate_json(path.read_bytes())
        for flag in ("envs", "algos"):
            stored = getattr(options, flag)
            imported = {name for name in stored if ":" in name.removeprefix("attn_env:")}
            if not imported <= set(getattr(self.options, flag)):
                raise InputError(
                    f"{path} names a module, and a stored run never imports one. If you trust "
                    f"it, add --{flag} {shlex.join(stored)}"
                )
        return type(self)(options)

    def run(self) -> None:
        """Run the command."""
        from attn_env.benchmarking.runs import find_pending_jobs, write_results
        from attn_env.evaluation.jobs import JobStore
        from attn_env.evaluation.run_directory import (
            add_resume_hint,
            claim_run_directory,
            write_json,
        )
        from attn_env.evaluation.workers import open_executor, run_and_store

        if self.resume and self.out:
            raise InputError("--resume continues in the run's own directory, so it takes no --out.")
        with (
            claim_run_directory(self.resume or self.out, "benchmark", bool(self.resume)) as path,
            open_executor(self._choose_process_count(), self.worker.scheduler) as execute,
        ):
            jobs, store = self._make_jobs(), JobStore(path)
            write_json(self.options.model_dump(), path / OPTIONS_FILE)
            pending = find_pending_jobs(jobs, store)
            count = format_count(len(pending), "job")
            print(f"{count} to do of {len(jobs):,}, in {path}", flush=True)
            with add_resume_hint(path, "benchmark"):
                errors = run_and_store(pending, execute, store, "Benchmarking", verbose=True)
                if finished := [job for job in jobs if job.key not in errors]:
                    print(f"\n{write_results(finished, store)}\n")
            caveats = (text for job in finished for text in store.read_metadata(job.key).caveats)
            for caveat in dict.fromkeys(caveats):
                print(f"Warning: {caveat}")
        if finished:
            names = sorted(file.name for file in path.iterdir() if file.suffix in (".csv", ".png"))
            print(f"Saved in {path}; see {', '.join(names)}")
        if errors:
            failed = (job for job in jobs if job.key in errors)
            causes = [f"  {job.task.name}, {job.label}: {errors[job.key]}" for job in failed]
            raise InputError(
                f"{format_count(len(errors), 'job')} failed, and the tables omit them. To retry: "
                f"attn-env benchmark --resume {path}\n"
                + "\n".join(list(dict.fromkeys(causes))[:MAX_PRINTED_FAILURES])
            )

    def _choose_process_count(self) -> int | None:
        """Return ``--jobs``, or by default 1 if a worker would not know a task or a part."""
        built_in = (*TASKS, *GLIMPSE_TASKS, STUDY_TASK)
        is_local = any(":" not in env and env not in built_in for env in self.options.envs)
        if self.worker.jobs is None and (is_local or Registry.has_registrations):
            return 1
        return self.worker.jobs

    def _make_jobs(self) -> list[BenchmarkJob]:
        """Validate the options, each env and each algorithm, before any job starts."""
        from attn_env.benchmarking.comparison import parse_seeds, validate_distinct
        from attn_env.benchmarking.runs import BenchmarkJob, Training

        from .policy_training import get_default_timesteps, validate_policy_training

        options, jobs = self.options, []
        seeds = parse_seeds(options.seeds)
        if options.algos:
            validate_distinct("algos", options.algos)
        if options.timesteps is not None and options.timesteps < 1:
            raise InputError(f"--timesteps must be positive, not {options.timesteps}.")
        for task in self._make_tasks():
            timesteps = options.timesteps or get_default_timesteps(task.env_id)
            for name in options.algos:
                validate_policy_training(task.env_id, *_split_algorithm(name))
            trainings = [Training(name, timesteps, train_algorithm) for name in options.algos]
            jobs += [BenchmarkJob(task, seed, t) for t in (*trainings, None) for seed in seeds]
        return jobs

    def _make_tasks(self) -> list[BenchmarkTask]:
        from attn_env.benchmarking.comparison import identify_task, validate_distinct
        from attn_env.benchmarking.runs import BenchmarkTask

        options, tasks = self.options, []
        env_ids = options.envs or ((STUDY_TASK,) if options.data else tuple(GLIMPSE_TASKS))
        sources = {"data": options.data, "test_data": options.test}
        arguments = {name: source for name, source in sources.items() if source is not None}
        settings: list[str | None] = [
            f"{name}={json.dumps(value)}"
            for name, values in parse_sweeps(options.env_sweep, "max_glimpses=2,4").items()
            for value in values
        ]
        for env_id, setting in product(env_ids, settings or [None]):
            assignments = [*options.env_set, setting] if setting else options.env_set
            values = arguments | parse_hyperparameters(assignments, "cost=0.01")
            tasks.append(BenchmarkTask(env_id, setting, values, identify_task(env_id, values)))
        validate_distinct("envs and swept values", [task.name for task in tasks])
        return tasks


def train_algorithm(
    env_id: str, name: str, seed: int, timesteps: int, env_arguments: Mapping[str, Any]
) -> tuple[Any, pl.DataFrame]:
    """Train the entry ``name`` of ``--algos``, and return the policy and its learning curves."""
    from .policy_training import train_policy

    algo, policy = _split_algorithm(name)
    return train_policy(env_id, algo, seed, timesteps, policy, env_arguments)


def _split_algorithm(name: str) -> tuple[str, str | None]:
    algo, _, policy = name.partition("/")
    return algo, policy or None
