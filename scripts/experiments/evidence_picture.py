"""Draw the README's picture from a run of ``attn-env train-agent`` on the simulator."""

from pathlib import Path

import numpy as np
import polars as pl
import tyro
from matplotlib.figure import Figure

from attn_env import load_study
from attn_env.figures import COLOURS, save_figure, use_style
from attn_env.figures.traces import PATTERN_COLOUR, draw_traces

SECONDS = 30


@use_style()
def main(run: Path, /, out: Path = Path("docs/images/evidence.png")) -> None:
    """Draw the first held-out recording of RUN, with its evidence and its planted gestures."""
    prediction = pl.read_csv(run / "predictions.csv").row(0, named=True)
    name, predicted = prediction["recording"], prediction["predicted"]
    (recording,) = (recording for recording in load_study("maze-sim") if recording.name == name)
    bins = pl.read_parquet(run / "attributions.parquet").filter(recording=name).drop_nulls()
    starts, durations = bins["start"].to_numpy(), (bins["end"] - bins["start"]).to_numpy()
    evidence = bins[f"logit.{predicted}"].to_numpy() / durations

    figure = Figure((9, 3.8), layout="constrained")
    traces, bars = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    draw_traces(traces, recording, 0, SECONDS)
    traces.set(xlabel="")
    traces.set_title(
        f"Simulated, unseen participant of class {recording.label}: predicted"
        f" {predicted} with probability {prediction[f'score.{predicted}']:.2f}",
        loc="left",
    )
    colours = np.where(evidence > 0, COLOURS[0], COLOURS[1])
    bars.bar(starts, evidence, durations, align="edge", color=colours)
    bars.set(xlabel="time (s)", ylabel=f"evidence for {predicted}\n(logits/s)")
    bars.spines[["top", "right"]].set_visible(False)
    for start, end, _ in recording.patterns:
        for axes in (traces, bars):
            span = axes.axvspan(start, end, color=PATTERN_COLOUR, alpha=0.2, linewidth=0)
    figure.legend([span], ["planted gesture"], loc="lower left", frameon=False)
    out.unlink(missing_ok=True)
    save_figure(figure, out)


if __name__ == "__main__":
    tyro.cli(main)
