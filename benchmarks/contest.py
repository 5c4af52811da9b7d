"""Timing this project beside a peer in one process, turn by turn."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Does one round of the work, on the inputs of that round, and returns when it is complete.
Runner = Callable[[int], Any]


class Contest(NamedTuple):
    unit: str
    # Units of work in a round.
    work: float
    target: float
    ours: Runner
    # The peer under each setting worth trying; the fastest competes.
    peers: Mapping[str, Runner]
    # Says how far the two sides' outputs of one round agree.
    compare: Callable[[Any, Any], str]


def timed(label: str, runner: Runner, number: int) -> tuple[float, Any]:
    start = time.perf_counter()
    output = runner(number)
    seconds = time.perf_counter() - start
    print(f"  {label}: {seconds:.2f} s", file=sys.stderr)
    return seconds, output


def measure(name: str, contest: Contest, rounds: int) -> dict[str, Any]:
    print(name, file=sys.stderr)
    first, our_output = timed("ours, compiling", contest.ours, 0)
    _, peer_output = timed("peer, warming up", next(iter(contest.peers.values())), 0)
    trials = {setting: timed(setting, peer, 0)[0] for setting, peer in contest.peers.items()}
    best = min(trials, key=trials.__getitem__)
    turns = [
        (timed("ours", contest.ours, number)[0], timed(best, contest.peers[best], number)[0])
        for number in range(1, rounds + 1)
    ]
    ours, peer = (contest.work / statistics.mean(side) for side in zip(*turns, strict=True))
    return {
        "name": name,
        "ours": ours,
        "peer": peer,
        "ratio": ours / peer,
        "target": contest.target,
        "unit": contest.unit,
        "ratio_by_round": [theirs / mine for mine, theirs in turns],
        "peer_setting": best,
        "first_call_seconds": first,
        "agreement": contest.compare(our_output, peer_output),
    }
