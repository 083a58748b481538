"""The round between a causal norm's sums and its output, which follows the table through time.

A *sequence* is the frames of one group of one sample. They lie `frame_step` apart in the table.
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
    rows, sequences = a.all_statistics, a.all_statistics // a.frames
    counts, means, stds = a.table + COUNT * rows, a.table + MEAN * rows, a.table + STD * rows
    for worker in range(first_worker, last_worker):
        for sequence in share(a, worker, sequences):
            seen = mean = squares = 0.0
            if a.past and a.past[sequence] > 0.0:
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
                a.table[RSTD * rows + at] = 1.0 / sqrt(squares / total + a.eps)
                at += a.frame_step


def backward(first_worker: int, last_worker: int, a: Arguments) -> None:
    """From each frame's projections to those that also have its effect on the later frames.

    Frame t adds −rstd · along_ones − rstd² · along_output · (x − mean) to the gradient of every x
    up to itself. The sum of those lines is kept as a level at the current mean, and a slope.
    """
    rows = a.all_statistics
    means, rstds = a.statistics + MEAN * rows, a.statistics + RSTD * rows
    along_ones, along_output = a.table, a.table + rows
    for worker in range(first_worker, last_worker):
        for sequence in share(a, worker, rows // a.frames):
            at = first_frame(a, sequence) + (a.frames - 1) * a.frame_step
            level, slope, mean = 0.0, 0.0, means[at]
            for _ in range(a.frames):
                rstd = rstds[at]
                level += slope * (means[at] - mean) + rstd * along_ones[at]
                slope, mean = slope + rstd * rstd * along_output[at], means[at]
                along_ones[at], along_output[at] = level / rstd, slope / rstd / rstd
                at -= a.frame_step
