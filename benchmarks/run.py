"""Times this project beside its peers. docs/performance.md gives the method."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, get_args

from coins_jax.core import process
from coins_jax.core.cli import parsing
from coins_jax.core.configs import Dtype
from coins_jax.core.nn import precision

# The module of each row, which has a function of the row's name.
ROWS = {
    "beam": "decoding",
    "recursion": "decoding",
    "recursion_one": "decoding",
    "starter": "decoding",
    "starter_one": "decoding",
    "train_coins": "train_coins",
    "train_adapter": "train_coins",
    "train_erec": "encoder",
    "predict_erec": "encoder",
    "deepwalk": "graphs",
    "read_graph": "graphs",
}
COLUMNS = {
    "Name": "`{name}`",
    "Ours": "{ours:.3g} {unit}",
    "Peer": "{peer:.3g}",
    "Ratio": "{ratio:.2f}",
    "Of the limit": "{share}",
    "First call": "{first_call_seconds:.0f} s",
    "Memory": "{peak_gigabytes:.1f} GB",
    "Peer's setting": "{peer_setting}",
    "Agreement": "{agreement}",
}


def measure_here(args: argparse.Namespace) -> dict[str, Any]:
    # Before either side starts its threads, so that both get the allocator's settings.
    process.take_over()
    # JAX would take most of a GPU's memory before the peer has any.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import contest
    from inputs import Inputs

    with tempfile.TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch), args.model, args.dtype)
        found = getattr(importlib.import_module(ROWS[args.only]), args.only)(inputs)
        dtype = precision.resolve_dtype(args.dtype)
        row = contest.measure(found, args.rounds, lambda: precision.matmul_speed(dtype, found.int8))
    return {
        "name": args.only,
        **row,
        "dtype": f"{args.dtype} ({dtype})",
        "real_inputs": bool(inputs.data),
    }


def measure_apart(name: str) -> dict[str, Any]:
    """In a process of its own, so that no row inherits another's memory."""
    print(name, file=sys.stderr)
    command = [sys.executable, *sys.argv, f"--only={name}", "--json"]
    (row,) = json.loads(subprocess.check_output(command))
    # All rows can take an hour, and one that fails should not lose those before it.
    print(" ", json.dumps(row), file=sys.stderr)
    return row


def main() -> None:
    parser = parsing.Parser(description=__doc__)
    parser.add_argument("--only", choices=ROWS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--model", type=parsing.path, default="runs/coins", help="the COINS of `recursion`"
    )
    parser.add_argument("--dtype", choices=get_args(Dtype), default="auto")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rows = [measure_here(args)] if args.only else list(map(measure_apart, ROWS))
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|")
    for row in rows:
        share = f"{row['share_of_limit']:.0%}" if row["share_of_limit"] else ""
        print("|", " | ".join(COLUMNS.values()).format(**row, share=share), "|")


if __name__ == "__main__":
    sys.exit(parsing.exit_status(main))
