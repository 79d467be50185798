"""What the steps trained on: the job's throughput, and whether slow steps had larger batches."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from paceline import journal
from paceline.analysis.detect._fault import some_of
from paceline.analysis.detect._stacks import Steps
from paceline.analysis.findings import BatchSizes, Dimension, Throughput
from paceline.analysis.graph import StepMatrix
from paceline.analysis.model import Floats, Ints, Rank, RecordedJob
from paceline.profile import EVALUATION

_SAMPLED_RANKS = 16
_SAME_DATA = (Dimension.TENSOR, Dimension.PIPELINE, Dimension.CONTEXT)


def throughput(
    job: RecordedJob, matrix: StepMatrix, layout: Mapping[Dimension, int], stages: Ints
) -> Throughput | None:
    """Return the whole job's, over the judged steps that do not evaluate."""
    rows = np.flatnonzero(stages == 0)  # Later stages get activations.
    trains = ~matrix.spent[EVALUATION].any(axis=0)
    numbers, times = matrix.numbers[trains], matrix.step_times[trains]
    rates = []
    for row in some_of(rows, _SAMPLED_RANKS):
        sizes, _, known = _sizes(job.ranks[row], numbers)
        if len(known):
            rates.append(1000 * sizes.sum(axis=0) / times[known].sum())
    if not rates:
        return None
    replicas = job.world_size / math.prod(layout.get(each, 1) for each in _SAME_DATA)
    samples, tokens, _ = (replicas * np.mean(rates, axis=0)).tolist()
    return Throughput(samples, tokens or None)


def compare_batches(job: RecordedJob, slow: Steps, usual: Steps) -> BatchSizes | None:
    """Return how the batches of the `slow` steps differ from those of the `usual` ones."""
    sides = []
    for steps in (slow, usual):
        found = [_sizes(job.by_number[rank], steps[rank]) for rank in list(steps)[:_SAMPLED_RANKS]]
        if not (shapes := Counter(shape for _, each, _ in found for shape in each)):
            return None
        elements = np.concatenate([sizes[:, -1] for sizes, _, _ in found]).mean()
        sides.append((max(float(elements), 1), shapes.most_common(1)[0][0]))
    (elements, shape), (usual_elements, usual_shape) = sides
    return BatchSizes(elements / usual_elements, shape, usual_shape)


def _sizes(rank: Rank, numbers: Ints) -> tuple[Floats, list[str], Ints]:
    """Return the sizes and shapes of the steps that have them, and those steps' indexes."""
    runs = [run for _, note in rank.noted(journal.Batches) for run in note.runs]
    table = np.array([run[:-1] for run in runs], float).reshape(-1, 5)
    first, count = table[:, 0], table[:, 1]
    run = np.searchsorted(first, numbers, side="right") - 1
    known = np.flatnonzero(numbers < np.append(first + count, -1)[run])
    return table[run[known], 2:], [runs[index][-1] for index in run[known]], known
