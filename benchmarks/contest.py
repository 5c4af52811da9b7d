"""Timing this project beside a peer in one process, turn by turn."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from inputs import DEVICE

# Does one round of the work, on the inputs of that round, and returns when it is complete.
Runner = Callable[[int], Any]
# A short round, on inputs of its own, in which to compile and to try the peer's settings.
TRIAL = 0
# Training steps in a round.
STEPS = 10 if DEVICE == "cuda" else 1


class Contest(NamedTuple):
    unit: str
    # Units of work in a round.
    work: float
    ours: Runner
    # The peer under each setting worth trying, made on request; the fastest competes.
    peers: Callable[[], Mapping[str, Runner]]
    # Says how far the two sides' outputs of the first round agree.
    compare: Callable[[Any, Any], str]
    # The FLOPs of a round's products with weights, for real tokens alone, where they are known.
    flops: Callable[[int], float] | None = None
    # Training is compared on its first step, before the trials move the peer on.
    trains: bool = False
    # Whether those products are of integers.
    int8: bool = False


def in_rounds(step: Callable[[int], Any]) -> Runner:
    """Rounds of `STEPS` steps, with no wait between them. Each gives its first step's losses."""

    def run(number: int) -> list[float]:
        losses = list(map(step, steps_of(number)))
        first, _last = ([float(loss) for loss in losses[at]] for at in (0, -1))
        return first

    return run


def steps_of(number: int) -> range:
    return range(number * STEPS, (number + 1) * STEPS)


def timed(label: str, runner: Runner, number: int) -> tuple[float, Any]:
    start = time.perf_counter()
    output = runner(number)
    seconds = time.perf_counter() - start
    print(f"  {label}: {seconds:.2f} s", file=sys.stderr)
    return seconds, output


def measure(contest: Contest, rounds: int, limit: Callable[[], float]) -> dict[str, Any]:
    """`limit` measures the machine's FLOP/s on one large matrix product."""
    first = timed("ours, compiling", contest.ours, TRIAL)
    # Before the peer takes any.
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peers = contest.peers()
    warm_up = timed("peer, warming up", next(iter(peers.values())), TRIAL)
    # On a GPU each setting has shapes of its own to compile and tune.
    tries = range(2 if DEVICE == "cuda" else 1)
    best = min(peers, key=lambda name: min(timed(name, peers[name], TRIAL)[0] for _ in tries))
    if contest.trains:
        # The peer has had several steps in which to touch its memory for the first time.
        timed("ours, warming up", contest.ours, TRIAL)
    numbers = range(1, rounds + 1)
    turns = [(timed("ours", contest.ours, n), timed(best, peers[best], n)) for n in numbers]
    ours, peer = (statistics.mean(turn[side][0] for turn in turns) for side in range(2))
    flops = statistics.mean(map(contest.flops, numbers)) if contest.flops else None
    mine, theirs = (first, warm_up) if contest.trains else turns[0]
    return {
        "ours": contest.work / ours,
        "peer": contest.work / peer,
        "ratio": peer / ours,
        "unit": contest.unit,
        "ratio_by_round": [theirs[0] / mine[0] for mine, theirs in turns],
        "flops_a_second": flops and flops / ours,
        "share_of_limit": flops and flops / ours / limit(),
        "first_call_seconds": first[0],
        "peak_gigabytes": memory / 1e9,
        "peer_setting": best,
        "agreement": contest.compare(mine[1], theirs[1]),
    }
