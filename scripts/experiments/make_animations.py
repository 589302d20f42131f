"""Write docs/reference/envs/<id>.gif for each built-in env. A glimpse env shows its oracle."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from attn_env.backbone.episodes import select_greedy
from attn_env.env.batch import dequantize_actions
from attn_env.env.registration import GLIMPSE_TASKS, TASKS, make_core

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "docs/reference/envs"
FRAME_MILLISECONDS, COLOUR_COUNT = 700, 32
MIN_FRAME_COUNT = 6


def iter_frames(core: Any, is_glimpse: bool, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the frames of one episode. An env over tiles reads its most salient unread window."""
    core.reset([rng])
    while not core.done.all():
        yield core.render(0)
        if is_glimpse:
            core.apply(core.get_oracle_actions())
        else:
            core.step(dequantize_actions(select_greedy(core.episodes).numpy(), core.start_count))
    if not is_glimpse:
        yield core.render(0)


def main() -> None:
    for env_id in [*GLIMPSE_TASKS, *TASKS]:
        core = make_core(env_id, split="held-out", render_mode="rgb_array")
        frames: list[np.ndarray] = []
        rng = np.random.default_rng(0)
        while len(frames) < MIN_FRAME_COUNT:
            frames += iter_frames(core, env_id in GLIMPSE_TASKS, rng)
        first, *others = (
            Image.fromarray(frame).quantize(COLOUR_COUNT, Image.Quantize.FASTOCTREE)
            for frame in frames
        )
        path = OUTPUT_DIRECTORY / f"{env_id}.gif"
        first.save(path, save_all=True, append_images=others, duration=FRAME_MILLISECONDS, loop=0)


if __name__ == "__main__":
    main()
