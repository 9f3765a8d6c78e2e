"""Timing rivals in turns, so that a noisy machine favours none of them."""

import statistics
import time


def median_seconds(actions, repeats):
    seconds = {name: [] for name in actions}
    for _ in range(repeats):
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def print_ratios(seconds, limits):
    """Each time as a multiple of the first. Returns whether all are within their limits."""
    baseline = next(iter(seconds.values()))
    for name, taken in seconds.items():
        limit = f"  (at most {limits[name]}x)" if name in limits else ""
        print(f"{name:44}{taken:7.2f} s {taken / baseline:6.2f}x{limit}", flush=True)
    return all(seconds[name] <= limit * baseline for name, limit in limits.items())
