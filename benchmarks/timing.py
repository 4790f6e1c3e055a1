"""Time rivals in turns, so that a busy machine slows them alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence


def interleave(
    rivals: Mapping[str, Callable[[], object]],
    seconds: float = 2.0,
    rounds: int = 9,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Give each rival's seconds per call in each round. The whole takes about `seconds`."""
    turn = seconds / rounds / len(rivals)
    for call in rivals.values():
        call()
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, call in rivals.items():
            start, calls, spent = clock(), 0, 0.0
            while spent < turn:
                call()
                calls += 1
                spent = clock() - start
            times[name].append(spent / calls)
    return times


def ratio(slow: Sequence[float], fast: Sequence[float]) -> str:
    """The median of the rounds' ratios, with their quartiles."""
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.1f}x ({low:.1f}-{high:.1f})"


def typical(times: Sequence[float]) -> str:
    """The median time, in a unit that suits it."""
    seconds = statistics.median(times)
    return f"{seconds * 1e6:.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"
