"""Times the contenders in turn, each with its best setting."""

import itertools
import statistics
from typing import Any

from cases import Case
from contenders import Contenders, Setting

_PILOT_SECONDS = 0.03
_ROUND_SECONDS = 0.2
_MAX_SAMPLES = 1500
_FINALISTS = 2


def _samples_for(seconds: float, case: Case, microseconds: float) -> int:
    return max(1, min(_MAX_SAMPLES, round(1e6 * seconds / (microseconds * case.batch))))


def _choose(settings: dict[str, Setting], case: Case) -> tuple[list[str], float]:
    """Returns the best settings, fastest first, and a rough time. The rounds measure afresh."""
    rough = next(iter(settings.values()))(case, 1)[0]
    if len(settings) == 1:
        return list(settings), rough
    samples = _samples_for(_PILOT_SECONDS, case, rough)
    times = {name: statistics.median(run(case, samples)) for name, run in settings.items()}
    # The machine's speed drifts, so the best few meet again.
    finalists = sorted(times, key=times.__getitem__)[:_FINALISTS]
    for name in finalists if len(times) > len(finalists) else ():
        times[name] = min(times[name], statistics.median(settings[name](case, 2 * samples)))
    finalists.sort(key=times.__getitem__)
    return finalists, times[finalists[0]]


def measure(contenders: Contenders, case: Case, rounds: int) -> dict[str, dict[str, Any]]:
    chosen = {name: _choose(settings, case) for name, settings in contenders.settings.items()}
    medians: dict[str, list[float]] = {name: [] for name in chosen}
    # The contenders take turns, so that a slow spell of the machine hits them all.
    for _, (name, ((setting, *_), rough)) in itertools.product(range(rounds), chosen.items()):
        samples = _samples_for(_ROUND_SECONDS, case, rough)
        medians[name].append(statistics.median(contenders.settings[name][setting](case, samples)))
    return {
        name: {
            "setting": chosen[name][0][0],
            "finalists": chosen[name][0],
            "median_us": statistics.median(row),
            "rounds_us": row,
        }
        for name, row in medians.items()
    }
