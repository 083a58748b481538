"""Time contestants in turn, so that all see the same machine, and print medians as ratios."""

import itertools
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

OURS = "isonorm"
Contestants = dict[str, Callable[[], object]]


class Case(NamedTuple):
    """One line of a table. Its ratios also count in the means of its `groups`."""

    groups: tuple[str, ...]
    label: str
    # Or what makes them, if that takes long and the case may be left out.
    contestants: Contestants | Callable[[], Contestants]
    grad_enabled: bool = True


def training_step(
    forward: Callable[[], torch.Tensor], inputs: Sequence[torch.Tensor], grad: torch.Tensor
) -> Callable[[], object]:
    return lambda: torch.autograd.grad(forward(), inputs, grad)


def compiled(function: Callable) -> Callable:
    """Inductor's best: specialized to this shape, and clear of the limit on recompilation."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False)


def medians(
    contestants: dict[Hashable, Callable[[], object]],
    seconds: float,
    rounds: int = 5,
    pause: float = 0.0,
) -> dict[Hashable, float]:
    """Each contestant's median time, over at least `rounds` rounds and `seconds`.

    A turn of a short call is about a millisecond of calls, made twice and timed the second time:
    the first pays for the caches and the heap that the previous contestant left behind. Ranks must
    make the same calls, so with no `seconds` every turn is one call, made twice. A `pause` before
    each turn lets the previous contestant's threads stop spinning.
    """
    times = {name: [] for name in contestants}
    for run in contestants.values():
        run()
    calls = {
        name: max(int(1e-3 / _timed(run, 1)), 1) if seconds else 1
        for name, run in contestants.items()
    }
    deadline = time.perf_counter() + seconds
    while min(map(len, times.values())) < rounds or time.perf_counter() < deadline:
        for name, run in contestants.items():
            if pause:
                time.sleep(pause)
                run(), run()
            first = _timed(run, calls[name])
            times[name].append(first if first > 0.05 and seconds else _timed(run, calls[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def _timed(run: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def peak_bytes(run: Callable[[], object]) -> int:
    """The most that torch's allocator holds at once during a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def report(
    cases: Iterable[Case], seconds: float, rounds: int = 5, pause: float = 0.0
) -> Iterator[str]:
    """Markdown lines: each rival's time over ours per case, then their geometric means."""
    ratios: dict[str, dict[str, list[float]]] = {}
    rivals: list[str] = []
    for groups, label, contestants, grad_enabled in cases:
        with torch.set_grad_enabled(grad_enabled):
            times = medians(
                contestants() if callable(contestants) else contestants, seconds, rounds, pause
            )
        ours = times.pop(OURS)
        if not rivals:
            rivals = list(times)
            yield from header("Case", f"{OURS}, ms", *rivals)
        for rival in times:
            for key in *groups, "all":
                ratios.setdefault(key, {}).setdefault(rival, []).append(times[rival] / ours)
        cells = [f"{times[rival] / ours:.2f}×" if rival in times else "" for rival in rivals]
        yield row(label, f"{ours * 1e3:.4f}", *cells)
    yield ""
    yield from header("Geometric mean (worst case)", *rivals)
    for group in sorted(ratios, key=lambda group: (group == "all", "," not in group, group)):
        values = ratios[group].values()
        yield row(group, *(f"{statistics.geometric_mean(v):.2f}× ({min(v):.2f}×)" for v in values))
    yield ""


def header(*titles: str) -> Iterator[str]:
    yield row(*titles)
    yield row("---", *["---:"] * (len(titles) - 1))


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
