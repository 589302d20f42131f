"""The compiled loops of a step and of the preview. In NumPy, call overhead would dominate them."""

import numpy as np
from numba import njit

# The columns of the slots' integer state. OFFSET is the episode's first bin within its recording,
# and CURSOR the end of the last glimpse within the episode.
RECORDING, OFFSET, FIRST_ROW, LENGTH, GLIMPSE_COUNT, CURSOR, IS_DONE = range(7)
SLOT_COLUMN_COUNT = 7


@njit(cache=True)
def _get_window_start(position: int, position_count: int, length: int, width: int) -> int:
    """Return the first bin of a window; the positions are evenly spaced over the recording."""
    return int(position * max(length - width, 0) / max(position_count - 1, 1) + 0.5)


@njit(cache=True)
def compute_motion_energy(
    values: np.ndarray,
    mask: np.ndarray,
    bounds: np.ndarray,
    first: np.ndarray,
    length: np.ndarray,
    position_count: int,
    width: int,
) -> np.ndarray:
    """Return the mean absolute change in each window and modality.

    :param values: (rows, channels)
    :param mask: (rows, modalities)
    :param bounds: the first column of each modality, and then the number of columns
    :param first: each recording's first row, (recordings,)
    :param length: each recording's number of bins, (recordings,)
    :param position_count: the number of windows
    :param width: the number of bins of a window
    :return: (recordings, modalities, position_count)
    """
    energy = np.zeros((len(first), mask.shape[1], position_count))
    for index in range(len(first)):
        # Windows span at least two bins, and together the whole recording.
        span = min(max(width, 2, -(-length[index] // position_count)), length[index])
        for modality in range(mask.shape[1]):
            for position in range(position_count):
                start = first[index]
                start += _get_window_start(position, position_count, length[index], span)
                total, pair_count = 0.0, 0
                for row in range(start + 1, start + span):
                    if mask[row, modality] and mask[row - 1, modality]:
                        pair_count += 1
                        for column in range(bounds[modality], bounds[modality + 1]):
                            total += abs(values[row, column] - values[row - 1, column])
                energy[index, modality, position] = total / max(pair_count, 1)
    return energy


@njit(cache=True)
def start_episodes(
    slot_indices: np.ndarray,
    recordings: np.ndarray,
    state: tuple[np.ndarray, ...],
    first: np.ndarray,
    length: np.ndarray,
    previews: np.ndarray,
) -> np.ndarray:
    """Put ``recordings`` into the slots ``slot_indices``, and return their observations."""
    slots, totals, _, observations = state
    preview_index = observations.shape[1] - previews.shape[1]
    initial = np.zeros((len(recordings), observations.shape[1]), np.float32)
    for index, slot in enumerate(slot_indices):
        recording = recordings[index]
        slots[slot], totals[slot] = 0, 0.0
        slots[slot, RECORDING] = recording
        slots[slot, FIRST_ROW], slots[slot, LENGTH] = first[recording], length[recording]
        _copy(previews[recording], initial[index, preview_index:])
        _copy(initial[index], observations[slot])
    return initial


@njit(cache=True)
def is_consistent(slots: np.ndarray, first: np.ndarray, length: np.ndarray) -> bool:
    """Return whether each of ``slots`` is an episode of the recordings ``first`` and ``length``."""
    for slot in slots:
        recording, offset = slot[RECORDING], slot[OFFSET]
        if not 0 <= recording < len(first) or slot[FIRST_ROW] != first[recording] + offset:
            return False
        if slot[LENGTH] != length[recording] - offset:
            return False
    return True


@njit(cache=True)
def apply_actions(
    actions: np.ndarray,
    state: tuple[np.ndarray, ...],
    data: tuple[np.ndarray, ...],
    rules: tuple,
) -> tuple[np.ndarray, ...]:
    """Advance every running episode in place. :class:`GlimpseCore` builds the tuples.

    :return: for each slot the reward, whether the episode ended, the correctness, the cost,
        whether the glimpse hit a known location, and the glimpse's first bin or -1
    """
    slots, totals, glimpses, observations = state
    _, _, bounds, targets, locations, widths, bin_costs = data
    _, position_count, min_glimpses, choose_modality, is_causal, hit_reward = rules
    slot_count, max_glimpses, modality_count = len(slots), glimpses.shape[1], len(bounds) - 1
    rewards, correctness, costs = np.zeros(slot_count), np.zeros(slot_count), np.zeros(slot_count)
    terminated, hits = np.zeros(slot_count, np.bool_), np.zeros(slot_count, np.bool_)
    starts = np.full(slot_count, -1)
    for index in range(slot_count):
        slot = slots[index]
        if slot[IS_DONE]:
            continue
        position, width_index, modality, stop, answer = actions[index]
        length, count = slot[LENGTH], slot[GLIMPSE_COUNT]
        if count == max_glimpses or slot[CURSOR] >= length or (stop and count >= min_glimpses):
            slot[IS_DONE] = terminated[index] = True
            rewards[index] = correctness[index] = 0 <= answer == targets[slot[RECORDING]]
            continue
        width = widths[width_index]
        start = max(_get_window_start(position, position_count, length, width), slot[CURSOR])
        end = min(start + width, length)
        slot[GLIMPSE_COUNT] += 1
        if is_causal:
            slot[CURSOR] = end
        low, high = (modality, modality + 1) if choose_modality else (0, modality_count)
        for read_modality in range(low, high):
            costs[index] += bin_costs[read_modality] * (end - start)
        totals[index, 0] += costs[index]
        totals[index, 1] += (end - start) * (high - low) / (length * modality_count)
        glimpse = (slot[OFFSET] + start, slot[OFFSET] + end, low, high)
        for column in range(4):
            glimpses[index, count, column] = glimpse[column]
        starts[index] = glimpse[0]
        hits[index] = _is_hit(glimpse, locations[slot[RECORDING]])
        rewards[index] = -costs[index]
        if hits[index] and _is_first_read(glimpses[index], count):
            rewards[index] += hit_reward
        budget = 1.0 if slot[CURSOR] >= length else (count + 1) / max_glimpses
        _write_observation(
            observations[index], slot, (start, end, low, high), width, budget, data, rules
        )
    return rewards, terminated, correctness, costs, hits, starts


@njit(cache=True)
def _copy(source: np.ndarray, destination: np.ndarray) -> None:
    """Copy a vector; this loop is several times faster than numba's slice assignment."""
    for index in range(len(source)):
        destination[index] = source[index]


@njit(cache=True)
def _is_hit(glimpse: tuple, locations: np.ndarray) -> bool:
    """Return whether the glimpse and a location overlap by half of the shorter of the two."""
    start, end, low, high = glimpse
    for index in range(len(locations)):
        first, last, modality = locations[index]
        overlap = min(end, last) - max(start, first)
        is_read = modality < 0 or low <= modality < high
        if is_read and overlap > 0 and 2 * overlap >= min(end - start, last - first):
            return True
    return False


@njit(cache=True)
def _is_first_read(glimpses: np.ndarray, index: int) -> bool:
    """Return whether the glimpse ``index`` overlaps no earlier one of its modality."""
    start, end, low, _ = glimpses[index]
    for earlier in range(index):
        first, last, modality, _ = glimpses[earlier]
        if modality == low and first < end and start < last:
            return False
    return True


@njit(cache=True)
def _write_observation(
    observation: np.ndarray,
    slot: np.ndarray,
    glimpse: tuple,
    width: int,
    budget: float,
    data: tuple[np.ndarray, ...],
    rules: tuple,
) -> None:
    """Write a glimpse into ``observation``, in the order of ``GlimpseLayout.split``."""
    values, mask, bounds = data[:3]
    (history, max_width), position_count, _, choose_modality = rules[:4]
    start, end, low, high = glimpse
    length, channel_count, modality_count = slot[LENGTH], values.shape[1], mask.shape[1]
    mask_index = max_width * channel_count
    position_index = mask_index + max_width * modality_count
    size = position_index + 2 + modality_count
    for entry in range(min(slot[GLIMPSE_COUNT], history) - 1, 0, -1):
        _copy(observation[(entry - 1) * size : entry * size], observation[entry * size :])
    observation[:size] = 0
    for offset in range(end - start):
        row = slot[FIRST_ROW] + start + offset
        for column in range(bounds[low], bounds[high]):
            observation[offset * channel_count + column] = values[row, column]
        for modality in range(low, high):
            observation[mask_index + offset * modality_count + modality] = mask[row, modality]
    observation[position_index] = min(2 * start / max(length - width, 1) - 1, 1.0)
    observation[position_index + 1] = width / max_width
    observation[position_index + 2 + low : position_index + 2 + high] = 1

    coverage, span = observation[history * size + low * position_count :], min(max_width, length)
    # No earlier position's window overlaps the glimpse.
    earliest = max(start - span, 0) * (position_count - 1) // max(length - span, 1)
    for position in range(earliest, position_count):
        first = _get_window_start(position, position_count, length, span)
        if first >= end:
            break
        overlap = min(end, first + span) - max(start, first)
        coverage[position] = max(coverage[position], overlap / span)
    coverage_rows = modality_count if choose_modality else 1
    observation[history * size + coverage_rows * position_count] = budget
