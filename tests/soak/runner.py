"""Run cases until the time is up, and report failures, counts and routes."""

import argparse
import itertools
import secrets
import time
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, field

from skdist._utils.routes import RouteName, recorded_routes
from soak.cases import Case, Limits
from soak.data import pick
from soak.jobs import JOBS

# The estimators keep state between calls, so they have the most ways to go wrong.
_JOB_NAMES = [*JOBS, "fitted", "fitted", "transformer", "nearest", "matrix"]


@dataclass
class Tally:
    """The numbers of cases, by what they were and by the routes that they took."""

    jobs: Counter = field(default_factory=Counter)
    data: Counter = field(default_factory=Counter)
    stored: Counter = field(default_factory=Counter)
    routes: Counter = field(default_factory=Counter)
    failed_seeds: list = field(default_factory=list)


def _parse(arguments):
    parser = argparse.ArgumentParser("python tests/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=1.0, help="how long to start new cases")
    parser.add_argument("--seed", type=int, help="the first case's seed (default: a random one)")
    parser.add_argument("--case", type=int, metavar="SEED", help="run this one case")
    parser.add_argument("--job", choices=JOBS, help="run only this kind of case")
    parser.add_argument("--metric", help="use this metric wherever a kind of case allows it")
    parser.add_argument(
        "--generated", action="store_true", help="use no real data, which needs the bench extra"
    )
    return parser.parse_args(arguments)


def _command_for(seed, options):
    """Return the command that repeats one case."""
    words = ["python tests/soak --case", str(seed)]
    if options.job:
        words += ["--job", options.job]
    if options.metric:
        words += ["--metric", options.metric]
    if options.generated:
        words += ["--generated"]
    return " ".join(words)


def _run_case(seed, options, tally):
    case = Case(seed, Limits(options.metric, has_real_data=not options.generated))
    name = pick(case.rng, [options.job] if options.job else _JOB_NAMES)
    with recorded_routes() as routes, warnings.catch_warnings():
        # The data is meant to reach the cases of which the library warns, such as a NaN result.
        warnings.simplefilter("ignore")
        try:
            JOBS[name](case)
            case.check_inputs_are_unchanged()
        except Exception:
            tally.failed_seeds.append(seed)
            notes = ", ".join(f"{key}={value}" for key, value in case.notes.items())
            print(f"FAILED with seed {seed}: {name}, {notes}")
            print("Routes:", ", ".join(sorted(route.name for route in routes)))
            print(traceback.format_exc(), end="")
            print(f"To repeat it: {_command_for(seed, options)}\n", flush=True)
    tally.jobs[name] += 1
    tally.data[case.notes.get("data")] += 1
    tally.stored[case.notes.get("stored")] += 1
    tally.routes.update(route.name for route in routes)


def _report(tally):
    titled = {
        "Kinds of case": tally.jobs,
        "Data": tally.data,
        "Stored dtypes": tally.stored,
        "Routes": tally.routes,
    }
    for title, counts in titled.items():
        print(f"{title}:", ", ".join(f"{name} {count}" for name, count in counts.most_common()))
    unseen = [route.name for route in RouteName if route.name not in tally.routes]
    print("Routes not seen:", ", ".join(unseen))
    print(f"{tally.jobs.total()} cases, {len(tally.failed_seeds)} failed", *tally.failed_seeds)


def main(arguments):
    """Run the soak with the arguments of a command line, and return its exit status."""
    options = _parse(arguments)
    tally = Tally()
    if options.case is not None:
        _run_case(options.case, options, tally)
    else:
        first = secrets.randbelow(10**9) if options.seed is None else options.seed
        print(f"Soaking for {options.minutes:g} minutes, from seed {first}", flush=True)
        deadline = time.monotonic() + 60 * options.minutes
        for seed in itertools.count(first):
            _run_case(seed, options, tally)
            if time.monotonic() >= deadline:
                break
    _report(tally)
    return 1 if tally.failed_seeds else 0
