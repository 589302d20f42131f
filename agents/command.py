"""``attn-env train-agent``."""

import tomllib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import tomli_w
import tyro
from pydantic import BaseModel, ConfigDict, create_model
from tyro.conf import OmitArgPrefixes

from attn_env.commands.train import Train
from attn_env.env.registration import DEFAULT_TASK, TaskSpec, get_task_spec, resolve_env
from attn_env.errors import InputError, prefix_errors
from attn_env.formatting import format_names
from attn_env.options import merge_settings, parse_assignments, validate_settings

from .glimpse.settings import GLIMPSE_PRESET
from .settings import (
    CHECKPOINT_SECONDS,
    DEFAULT_MODEL,
    ENV_PRESETS,
    MODEL_PRESETS,
    AgentSettings,
    NetworkSettings,
    PolicySettings,
    RuntimeSettings,
)

if TYPE_CHECKING:
    from attn_env.data.study import Study

    from .estimator import DTSERAClassifier

OPTIONS_FILE = "options.toml"
SETTING_GROUPS: dict[str, type[BaseModel]] = {
    "network": NetworkSettings,
    "agent": PolicySettings,
    "runtime": RuntimeSettings,
}
# The fields of TrainAgent that are not keys of an options file.
NON_FILE_FIELDS = ("config", "resume", "set", *SETTING_GROUPS)
# The options that a glimpse env refuses. It splits its own data, and has no checkpoints.
TILE_OPTIONS = ("split", "fold", "hold_out_by", "confirm_time_unit", "model", "checkpoint_seconds")


@dataclass
class TrainAgent(Train):
    """Train DTS-ERA, score it on held-out participants and show the attended windows."""

    env: str = DEFAULT_TASK
    """MazeAttn-v0, CueAttn-v0 or RareAttn-v0; a glimpse env, such as MazeSearch-v0, or Glimpse-v0
    with --data; or your own, as module:Id. It sets the default data and settings."""
    env_set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE ...")] = ()
    """Arguments of a glimpse env, such as cost=0.001 max_glimpses=4 test_data=test.ts."""
    model: str = DEFAULT_MODEL
    """dts-era, or a control: random-windows, most-salient, dts-only, attention-only,
    soft-attention, no-bonus or paper."""
    backbone: Path | None = None
    """A saved backbone or run, to use frozen instead of training one."""
    set: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME=VALUE ...")] = ()
    """Arguments of the SB3 algorithm, such as n_epochs=4 policy_kwargs.net_arch=[128,128]."""
    # A config file's table. As a field of `agent`, its recursive type would make tyro warn.
    hyperparameters: Annotated[dict[str, Any] | None, tyro.conf.Suppress] = None
    config: Path | None = None
    """A TOML file of these options, with the algorithm's under [hyperparameters]. Flags
    override it."""
    resume: Path | None = None
    """An unfinished run, to continue with its own options from its last checkpoint or model."""
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    """Minimum time between two checkpoints."""
    tensorboard: bool = False
    """Write TensorBoard logs of the policy into the run directory."""
    network: Annotated[NetworkSettings, OmitArgPrefixes] = field(default_factory=NetworkSettings)
    agent: Annotated[PolicySettings, OmitArgPrefixes] = field(default_factory=PolicySettings)
    runtime: Annotated[RuntimeSettings, OmitArgPrefixes] = field(default_factory=RuntimeSettings)

    name = "train-agent"

    def defaults(self) -> Self:
        """Return the defaults of the flags: the env's preset, then the model's, then the file."""
        path = self.resume / OPTIONS_FILE if self.resume else self.config
        if path is None:
            return self._apply_presets({})
        if self.resume and not path.is_file():
            raise InputError(f"{self.resume} is not a run of {self.name}: it has no {path.name}.")
        options = read_options(path)
        with prefix_errors(str(path)):
            self._validate_imports(options)
            return self._apply_presets(options)

    def run(self) -> None:
        if self.resume and (self.out or self.config):
            raise InputError(
                "--resume uses the run's directory and options; omit --out and --config."
            )
        if resolve_env(self.env).is_glimpse:
            return self._run_on_glimpse_env()
        if self.env_set:
            raise InputError(f"--env-set is for the glimpse envs, and {self.env} is not one.")
        self.build_model().validate_params()
        return super().run()

    def load_data(self) -> tuple[Study, str | None]:
        from attn_env.sources import load_study

        if self.data == self.env:  # The env was registered with a study or a function.
            return load_study(resolve_env(self.env).arguments["data"]), None
        return super().load_data()

    @contextmanager
    def open_run(self) -> Iterator[Path]:
        """Claim the run directory, and store the options that ``--resume`` reads."""
        from attn_env.evaluation.run_directory import LOCK_FILE

        from .training.checkpoints import find_checkpoints

        with super().open_run() as directory:
            self.out = directory
            if not self.resume:
                write_options(self._get_explicit_options(), directory / OPTIONS_FILE)
            try:
                yield directory
            except BaseException as error:
                names = {path.name for path in directory.iterdir()} - {LOCK_FILE}
                if find_checkpoints(directory):
                    error.add_note(f"To continue: attn-env {self.name} --resume {directory}")
                elif not self.resume and names == {OPTIONS_FILE}:
                    (directory / OPTIONS_FILE).unlink()
                raise

    def build_model(self) -> DTSERAClassifier:
        from .named import PRESET_CLASSES

        task = self._get_task_spec()
        backbone = self.backbone or resolve_env(self.env).arguments.get("backbone")
        if backbone is None and task.needs_shipped_backbone and self.data == task.data:
            backbone = task.backbone
        return PRESET_CLASSES[self.model](
            **self._build_settings().model_dump(),
            backbone=backbone,
            checkpoints=self.out,
            checkpoint_seconds=self.checkpoint_seconds,
            tensorboard=(self.out or Path()) / "tensorboard" if self.tensorboard else None,
            verbose=True,
        )

    def summarize_training(self, model: DTSERAClassifier, seconds: float) -> dict[str, Any]:
        backbone, training = model.backbone_, model.training_
        method = "no policy"
        if training["algo"]:
            method = f"{model.algo} with the {training['policy']} policy"
        if model.backbone is not None:
            method += " on a frozen backbone"
        duration = f"{seconds:.0f} s since resuming" if self.resume else f"{seconds:.0f} s"
        weights = model.ensemble_.shares if model.ensemble_ else {"state": 1.0}
        summary = ", ".join(f"{name} {weight:.0%}" for name, weight in weights.items())
        if not any(weights.values()):
            summary = "none; no source passed inner validation, so it predicts the class priors"
        print(f"Trained in {duration} on {backbone.device}, with {backbone.spec.lengths}")
        print(f"Model: {self.model}; {method}")
        print("Ensemble weights:", summary)
        return {
            "score_shares": weights,
            "env": self.env,
            "model": self.model,
            **training,
            "backbone": str(self.backbone) if self.backbone else None,
            "lengths": backbone.spec.lengths.model_dump(),
            "settings": model.settings_.model_dump(),
            "device": str(backbone.device),
        }

    def _run_on_glimpse_env(self) -> None:
        from .glimpse.agent import GlimpseAgent
        from .glimpse.recipes import GlimpseFactory
        from .glimpse.run import run_glimpse_training
        from .training.learning import validate_tensorboard

        if self.resume:
            raise InputError(
                "A run on a glimpse env has no checkpoints to resume. Start a new one."
            )
        if unused := [
            key for key in TILE_OPTIONS if getattr(self, key) != getattr(TrainAgent, key)
        ]:
            raise InputError(
                f"A glimpse env has no use for {format_names(unused)}. It holds out a fifth of the "
                "participants, or the file in --env-set test_data=PATH."
            )
        arguments = parse_hyperparameters(self.env_set, "cost=0.001")
        if "split" in arguments:
            raise InputError(
                "--env-set cannot set split: training and scoring each need their own."
            )
        if self.data != self.env:
            arguments["data"] = self.data
        settings = self._build_settings()
        GlimpseFactory.for_training(settings)
        if self.tensorboard:
            validate_tensorboard()
        pretrained = GlimpseAgent.load(self.backbone) if self.backbone else None
        with self.open_run() as directory:
            run_glimpse_training(
                directory,
                self.env,
                settings,
                arguments,
                pretrained=pretrained,
                use_tensorboard=self.tensorboard,
            )

    def _get_task_spec(self) -> TaskSpec:
        """Return the released task that the env over tiles is, or is derived from."""
        return get_task_spec(resolve_env(self.env).arguments.get("task", DEFAULT_TASK))

    def _get_env_preset(self) -> dict[str, Any]:
        """Return the env's default options. ``data`` is its id, unless its data has a name."""
        resolved = resolve_env(self.env)
        if resolved.is_glimpse:
            return {"data": self.env, **GLIMPSE_PRESET}
        task, arguments = self._get_task_spec(), resolved.arguments
        data = arguments.get("data") or task.data
        return {
            "data": str(data) if isinstance(data, str | Path) else self.env,
            **task.settings,
            **ENV_PRESETS.get(arguments.get("task", ""), {}),
            **{
                key: value for key, value in arguments.items() if key in PolicySettings.model_fields
            },
        }

    def _validate_imports(self, file_options: dict[str, Any]) -> None:
        """Raise if a file names a module to import that the flags do not name too."""
        for key, flag_value in (("env", self.env), ("algo", self.agent.algo)):
            value = str(file_options.get(key))
            if ":" in value.removeprefix("attn_env:") and value != flag_value:
                raise InputError(
                    f"{key}={value!r} imports a module, which a file cannot request. If you trust "
                    f"that module, also pass the same value as --{key}."
                )

    def _build_settings(self) -> AgentSettings:
        """Combine the option groups and ``--set``."""
        values = self.network.model_dump() | self.agent.model_dump() | self.runtime.model_dump()
        overrides = parse_hyperparameters(self.set)
        values["hyperparameters"] = merge_settings(self.hyperparameters or {}, overrides) or None
        return validate_settings(AgentSettings, **values)

    def _apply_presets(self, file_options: dict[str, Any]) -> Self:
        """Return a command with the presets of ``env`` and ``model``, then ``file_options``."""
        if self.model not in MODEL_PRESETS:
            known = format_names(MODEL_PRESETS, len(MODEL_PRESETS))
            raise InputError(f"There is no model {self.model!r}; there are {known}.")
        options = {**self._get_env_preset(), **MODEL_PRESETS[self.model], **file_options}
        command_fields: dict[str, Any] = {
            f.name: (f.type, f.default) for f in fields(self) if f.name not in NON_FILE_FIELDS
        }
        schema = create_model(
            "Options", __config__=ConfigDict(coerce_numbers_to_str=True), **command_fields
        )
        setting_values = {key: value for key, value in options.items() if key not in command_fields}
        settings = validate_settings(AgentSettings, **setting_values)
        groups: dict[str, Any] = {
            name: settings.select_fields(group) for name, group in SETTING_GROUPS.items()
        }
        return type(self)(**dict(validate_settings(schema, **options)), **groups)

    def _get_explicit_options(self) -> dict[str, Any]:
        """Return the options, other than ``out``, that differ from the presets."""
        defaults = self._apply_presets({})._flatten_options()
        options = self._flatten_options() | {"out": None}
        return {key: value for key, value in options.items() if value != defaults[key]}

    def _flatten_options(self) -> dict[str, Any]:
        options = {
            key: str(value) if isinstance(value, Path) else value
            for key, value in vars(self).items()
            if key not in NON_FILE_FIELDS
        }
        return options | self._build_settings().model_dump()


def read_options(path: Path) -> dict[str, Any]:
    """Return the options in the TOML file ``path``, with underscores in their names."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML: {error}.") from error
    table = _replace_values(table, "None", None)
    return {key.replace("-", "_"): value for key, value in table.items()}


def write_options(options: dict[str, Any], path: Path) -> None:
    """Write ``options`` to the TOML file ``path``. TOML has no null, so None becomes "None"."""
    path.write_text(tomli_w.dumps(_replace_values(options, None, "None")), "utf-8")


def parse_hyperparameters(
    assignments: Iterable[str], example: str = "n_epochs=4"
) -> dict[str, Any]:
    """Parse the ``assignments`` of ``--set``, nesting dotted names: a.b=1 is {"a": {"b": 1}}."""
    hyperparameters: dict[str, Any] = {}
    for name, value in parse_assignments(assignments, example).items():
        for key in reversed(name.replace("-", "_").split(".")):
            value = {key: value}
        hyperparameters = merge_settings(hyperparameters, value)
    return hyperparameters


def _replace_values(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_values(item, old, new) for key, item in value.items()}
    return new if value == old else value
