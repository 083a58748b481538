"""The round between a causal norm's sums and its output, which merges the table along time.

A *sequence* is the frames of one group of one sample. The table has a statistic for each frame,
and those of a sequence lie `frame_step` apart.
"""

from isonorm._core.statistics import COUNT, MEAN, RSTD, STD

from .arguments import Arguments
from .compiler import inline
from .simd.functions import sqrt
from .tasks import share


@inline
def first_frame(a: Arguments, sequence: int) -> int:
    return sequence // a.frame_step * a.frame_step * a.frames + sequence % a.frame_step


def forward(first_worker: int, last_worker: int, a: Arguments) -> None:
    """From each frame's statistics to those of the frames so far, by Welford's update."""
    stride, sequences = a.all_statistics, a.all_statistics // a.frames
    counts, means, stds = a.table + COUNT * stride, a.table + MEAN * stride, a.table + STD * stride
    for worker in range(first_worker, last_worker):
        for sequence in share(a, worker, sequences):
            seen = mean = squares = 0.0
            if a.past and a.past[sequence] > 0.0:  # the frames of earlier calls
                seen, mean = a.past[sequence], a.past[sequences + sequence]
                squares = seen * a.past[2 * sequences + sequence]
            at = first_frame(a, sequence)
            for _ in range(a.frames):
                count, step, before = counts[at], means[at] - mean, seen
                seen += count
                total = seen if seen > 0.0 else 1.0
                moved = step * (count / total)
                mean += moved
                squares += count * stds[at] * stds[at] + moved * before * step
                counts[at], means[at] = seen, mean
                a.table[RSTD * stride + at] = 1.0 / sqrt(squares / total + a.eps)
                at += a.frame_step


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    """From each frame's projections to those that also have its effect on the later frames.

    Frame t adds −rstd · along_ones − rstd² · along_output · (x − mean) to the gradient of every x
    up to itself. That is linear in x, so the sum over the later frames is kept as its `level` at
    the current mean, and its `slope`.
    """
    stride = a.all_statistics
    means, rstds = a.statistics + MEAN * stride, a.statistics + RSTD * stride
    along_ones, along_output = a.table, a.table + stride
    for worker in range(first_worker, last_worker):
        for sequence in share(a, worker, stride // a.frames):
            at = first_frame(a, sequence) + (a.frames - 1) * a.frame_step
            level, slope, mean = 0.0, 0.0, means[at]
            for _ in range(a.frames):
                rstd = rstds[at]
                level += slope * (means[at] - mean) + rstd * along_ones[at]
                slope, mean = slope + rstd * rstd * along_output[at], means[at]
                along_ones[at], along_output[at] = level / rstd, slope / rstd / rstd
                at -= a.frame_step
