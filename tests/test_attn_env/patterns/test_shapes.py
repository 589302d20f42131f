import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial.distance import pdist, squareform

from attn_env import InputError
from attn_env.patterns import shape_of
from attn_env.patterns.shapes import classify_shapes, describe_shapes

PHASE = np.linspace(0, 1, 10)
RING = np.exp(1.8j * np.pi * PHASE)


def make_two_spots(first_count, radius):
    spots = [
        radius * np.exp(2j * np.pi * np.arange(n) / n) for n in (first_count, 10 - first_count)
    ]
    return np.append(spots[0], spots[1] + 0.5)


EXAMPLES = [
    (0.015 * RING, "Circle", "Circle"),
    (0.02 * RING.real + 0.009j * RING.imag, "Oval", "Oval"),
    (0.04 * PHASE, "Shift", "Slide"),
    (make_two_spots(5, 0.01), *["Balanced Clutter Switching"] * 2),
    (make_two_spots(5, 0.05), *["Balanced Scatter Switching"] * 2),
    (make_two_spots(2, 0.01), *["Imbalanced Clutter Switching"] * 2),
    (make_two_spots(2, 0.05), *["Imbalanced Scatter Switching"] * 2),
    (0.15 * PHASE, "Local Line", "Local Line"),
    (0.6 * PHASE, "Global Scan", "Global Line"),
    (0.15 * (PHASE + 1j * np.abs(PHASE - 0.45)), "Local Scan", "Turning Around"),
    (0.06 * np.exp(4j * np.pi * PHASE), "Clutter", "Clutter"),
]


@pytest.mark.parametrize(
    ("path", "as_gaze", "as_touch"), EXAMPLES, ids=[row[1] for row in EXAMPLES]
)
def test_category_is_invariant_to_rotation_translation_and_noise(path, as_gaze, as_touch):
    rng = np.random.default_rng(100)
    for heading in np.arange(8):
        moved = path * np.exp(1j * heading)
        points = np.column_stack([moved.real, moved.imag]) + rng.normal(0.5, 0.0005, (10, 2))
        assert (shape_of(points), shape_of(points, gaze=False)) == (as_gaze, as_touch)


def compute_straightness(points):
    return (
        np.linalg.norm(points[-1] - points[0])
        / np.linalg.norm(np.diff(points, axis=0), axis=1).sum()
    )


def classify_switching(points):
    tree = minimum_spanning_tree(squareform(pdist(points))).toarray()
    side = connected_components(np.where(tree == tree.max(), 0, tree))[1]
    smaller_count = np.bincount(side).min()
    if tree.max() < pdist(points).max() / 2 or smaller_count < 2:
        return None
    tight = all(pdist(points[side == number]).max() < 0.05 for number in (0, 1))
    balance = "Balanced" if smaller_count >= len(points) / 3 else "Imbalanced"
    return f"{balance} {'Clutter' if tight else 'Scatter'} Switching"


def classify_one_path(points, gaze):
    """Apply the rules of docs/guides/patterns.md to one path."""
    diameter, (major, minor) = pdist(points).max(), np.linalg.svd(points - points.mean(axis=0))[1]
    if diameter < 0.05:
        small = "Shift" if gaze else "Slide"
        return "Circle" if major < 1.5 * minor else "Oval" if major < 3 * minor else small
    if name := classify_switching(points):
        return name
    if major >= 4 * minor and compute_straightness(points) >= 0.7:
        return "Local Line" if diameter < 0.25 else "Global Scan" if gaze else "Global Line"
    if gaze:
        local = "Local Scan" if compute_straightness(points) >= 0.4 else "Clutter"
        return "Global Scan" if diameter >= 0.25 else local
    middle = (len(points) - 1) // 2
    halves = points[: middle + 1], points[middle:]
    one, other = ((h[-1] - h[0]) / np.linalg.norm(h[-1] - h[0]) for h in halves)
    turns = min(map(compute_straightness, halves)) >= 0.7 and one @ other < 0.5
    return "Turning Around" if turns else "Clutter"


def test_batches_with_missing_points_match_the_reference_implementation():
    rng = np.random.default_rng(100)
    steps = rng.standard_t(2, (500, 10, 2)) + rng.normal(0, 1, (500, 1, 2))
    points = steps.cumsum(axis=1) * 10 ** rng.uniform(-2.8, -1.3, (500, 1, 1))
    present = rng.permuted(np.arange(10) < rng.integers(4, 11, (500, 1)), axis=1)
    categories = set()
    for gaze in (True, False):
        expected = [
            classify_one_path(path[mask], gaze) for path, mask in zip(points, present, strict=True)
        ]
        assert classify_shapes(points, present, gaze).tolist() == expected
        categories |= set(expected)
    assert categories == set(describe_shapes("screen"))


def test_stationary_point_is_a_circle_and_three_points_raise():
    assert shape_of(np.full((5, 2), 0.3)) == "Circle"
    with pytest.raises(InputError, match="4 or more rows"):
        shape_of(np.zeros((3, 2)))
