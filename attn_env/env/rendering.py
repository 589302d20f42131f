"""Rendering of one episode as an RGB image. It is separate so that matplotlib loads on demand."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ..data.study import Recording
from ..figures import use_style
from ..figures.traces import WINDOW_COLOUR, draw_traces

LATEST_GLIMPSE_ALPHA = 0.4
EARLIER_GLIMPSE_ALPHA = 0.12


class Span(NamedTuple):
    """An attended window: its seconds, its glimpse's number from 1, and a suffix to that number."""

    start: float
    end: float
    step: int
    suffix: str = ""


def render_episode(
    recording: Recording,
    is_simulated: bool,
    limits: tuple[float, float],
    spans: Sequence[Span],
    step_count: int,
) -> np.ndarray:
    """Draw a recording's traces, with each glimpse's windows shaded and numbered.

    :param recording: the episode's recording
    :param is_simulated: whether the title says so
    :param limits: the episode's start and end, in seconds
    :param spans: the attended windows, in order
    :param step_count: the largest number of glimpses
    :return: uint8 pixels, (400, 800, 3)
    """
    name = f"{recording.name} (simulated)" if is_simulated else recording.name
    last_step = spans[-1].step if spans else 0
    with use_style():
        figure = Figure(figsize=(8, 4), dpi=100)
        # A fixed position keeps the axes still between the frames of a video.
        axes = figure.add_axes((0.29, 0.12, 0.68, 0.8))
        draw_traces(axes, recording, *limits)
        labels: dict[float, list[str]] = {}
        for start, end, step, suffix in spans:
            alpha = LATEST_GLIMPSE_ALPHA if step == last_step else EARLIER_GLIMPSE_ALPHA
            axes.axvspan(start, end, color=WINDOW_COLOUR, alpha=alpha, linewidth=0)
            labels.setdefault((start + end) / 2, []).append(f"{step}{suffix}")
        for centre, texts in labels.items():
            axes.text(centre, 0.55, ", ".join(texts), horizontalalignment="center")
        axes.set_title(f"{name}: glimpse {last_step} of {step_count}", loc="left")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()
