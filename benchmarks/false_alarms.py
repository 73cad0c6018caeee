"""How often `iwfit compare` calls two equal methods different, beside two simpler tests."""

import numpy as np
from scipy import stats

from iwfit_hf.compare.summary import paired_difference

from common import save

TRIALS, ROWS = 2000, 2000
# The spread, on a probit scale, of what a method gains or loses on a whole seed, and on one row at every seed.
WORLDS = {"neither": (0, 0), "seeds": (0.03, 0), "rows": (0, 0.3), "both": (0.03, 0.3)}


def simulate(rng, seeds, seed_spread, row_spread):
    """Which rows two equally good methods get right. Both share each row's ease and each seed's luck."""
    shared = rng.normal(0.15, 1, ROWS) + rng.normal(0, 0.03, (seeds, 1))
    own = rng.normal(0, seed_spread, (2, seeds, 1)) + rng.normal(0, row_spread, (2, 1, ROWS))
    return shared + own + rng.normal(0, 0.35, (2, seeds, ROWS)) > 0


def rates(seeds, spreads):
    rng, calls = np.random.default_rng(0), []
    for _ in range(TRIALS):
        first, second = simulate(rng, seeds, *spreads)
        table = first.astype(float) - second
        ours = paired_difference(first, second).verdict in ("better", "worse")
        margins = [stats.t.ppf(0.975, len(means) - 1) * stats.sem(means) for means in (table.mean(1), table.mean(0))]
        calls.append([ours, *(abs(table.mean()) > margin for margin in margins)])
    return dict(zip(("iwfit", "t-test over seeds", "t-test over rows"), np.mean(calls, 0).round(3).tolist()))


if __name__ == "__main__":
    save(
        "false_alarms",
        {f"{n} seeds, {name}": rates(n, spreads) for n in (2, 3, 5, 10) for name, spreads in WORLDS.items()},
    )
