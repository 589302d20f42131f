"""The learning curves of a policy: its training return, and its scores on held-out data."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import polars as pl
from stable_baselines3.common.callbacks import BaseCallback

from attn_env.backbone.runtime import use_seed

# Returns a policy's held-out scores by name.
Scorer = Callable[[Any], Mapping[str, float]]
INTERVAL_COUNT = 10
CURVE_SCHEMA = {"curve": pl.String, "step": pl.Int64, "value": pl.Float64}


class LearningCurves(BaseCallback):
    """Records points at the start of training and after each tenth of it, also in SB3's log.

    The curve ``episode return`` is the mean over the training episodes since the previous point.

    :param timesteps: the algorithm's total number of env steps
    :param score_held_out: returns the current policy's held-out scores by name, or is None
    """

    def __init__(
        self, timesteps: int, score_held_out: Callable[[], Mapping[str, float]] | None
    ) -> None:
        super().__init__()
        self.timesteps, self.score_held_out = timesteps, score_held_out
        # JSON-compatible, so that a checkpoint can hold it.
        self.state: dict[str, Any] = {"rows": [], "next_point": 0, "sum": 0.0, "count": 0}

    def build_table(self) -> pl.DataFrame:
        """Return the points as rows of ``curve, step, value``."""
        table = pl.DataFrame(self.state["rows"], CURVE_SCHEMA, orient="row")
        return table.sort("curve", maintain_order=True)

    def _on_training_start(self) -> None:
        self._returns = np.zeros(self.training_env.num_envs)

    def _on_step(self) -> bool:
        dones = self.locals["dones"]
        self._returns += self.locals["rewards"]
        self.state["sum"] += float(self._returns[dones].sum())
        self.state["count"] += int(dones.sum())
        self._returns[dones] = 0
        return True

    def _on_rollout_start(self) -> None:
        point = INTERVAL_COUNT * self.model.num_timesteps // self.timesteps
        if point >= self.state["next_point"]:
            self.state["next_point"] = point + 1
            self._record_point()

    def _on_training_end(self) -> None:
        self._record_point()

    def _record_point(self) -> None:
        state, step = self.state, self.model.num_timesteps
        with use_seed(0, self.model.device):  # Scoring must not advance training's generators.
            scores = self.score_held_out() if self.score_held_out else {}
        values = {f"held-out {name}": float(value) for name, value in scores.items()}
        if state["count"]:
            values["episode return"] = state["sum"] / state["count"]
        state.update(sum=0.0, count=0)
        state["rows"] += [(name, step, value) for name, value in values.items()]
        # Logger.dump would also flush, and so split, the means of other callbacks.
        tags = {name.replace(" ", "/", 1): value for name, value in values.items()}
        for writer in self.logger.output_formats:
            writer.write(tags, dict.fromkeys(tags), step)  # type: ignore[arg-type]
