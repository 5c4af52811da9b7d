"""Checks this machine's GPU against its CPU, and times COINS on it beside PyTorch.

It needs no network, no data and no install: the weights are seeded, and of GPT-2 small's shape.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from coins_jax.core import process

# Each timed part's function, and its stories a step or a round. What matters most comes first.
TIMED = {
    "training_64": ("train_coins", 64),
    "recursion_1024": ("recursion", 1024),
    "training_4": ("train_coins", 4),
    "recursion_1": ("recursion", 1),
}
PARTS = ("values", *TIMED)
TOY = {"vocab_size": 4096, "layers": 2, "width": 64, "heads": 2, "inner_width": 128}


def values(scratch: Path) -> dict[str, Any]:
    import jax
    import train_coins
    from etils import epath
    from inputs import GPT2Config, Inputs

    from coins_jax.core.training.trainer import Trainer
    from coins_jax.core.workflow import selfcheck
    from coins_jax.pipeline import selfcheck as decoding

    def trainer_in(dtype: str) -> Trainer:
        inputs = Inputs(scratch, changes={"dtype": dtype}, shape=GPT2Config(**TOY))
        method, _ = inputs.coins()
        items = train_coins.joint_items(inputs, method)
        return method.backbones.trainer(items, items[:1], method.settings.training, 0)

    found = [*selfcheck.findings(trainer_in, epath.Path(scratch, "saved")), *decoding.findings()]
    return {
        "device": jax.devices()[0].device_kind,
        "checks": list(map(str, found)),
        "failed": any(each.failed for each in found),
    }


def timed(part: str, scratch: Path, toy: bool) -> dict[str, Any]:
    import contest
    import decoding
    import jax
    import searches
    import train_coins
    from inputs import SETTINGS, GPT2Config, Inputs

    from coins_jax.core.nn import precision
    from coins_jax.core.parallel import accelerators

    inputs, (name, stories) = Inputs(scratch), TIMED[part]
    if toy:
        limits = dataclasses.replace(SETTINGS["limits"], sentence=4, rules=8)
        inputs = Inputs(scratch, changes={"limits": limits}, shape=GPT2Config(**TOY))
    searches.WITH_GENERATE = True
    make = {"train_coins": train_coins.train_coins, "recursion": decoding.recursion}[name]
    found = make(inputs, min(stories, 4) if toy else stories)
    row = contest.measure(found, 3, lambda: precision.matmul_speed(precision.resolve_dtype("auto")))
    chip = accelerators.of_kind(jax.devices()[0].device_kind)
    return row | {"utilisation": chip and row["flops_a_second"] / chip.flops}


def run_apart(part: str, toy: bool, seconds: float) -> dict[str, Any]:
    """In a process of its own, which can be ended in time and leaves the device's memory free."""
    command = [sys.executable, __file__, f"--here={part}", *["--toy"] * toy]
    # JAX would take most of a GPU's memory before the peer has any.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ, "COINS_JAX_DATA": ""}
    # To a file, since the peer's compilers may outlive the process and would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        try:
            subprocess.run(command, env=environment, stdout=output, timeout=seconds, check=True)
        except subprocess.TimeoutExpired:
            return {"skipped": "out of time; raise --minutes"}
        except subprocess.CalledProcessError as error:
            return {"failed": f"exit status {error.returncode}"}
        output.seek(0)
        return json.loads(output.read().splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default="runs/accelerator.json")
    parser.add_argument("--minutes", type=float, default=7.8, help="after which it stops")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--toy", action="store_true", help="a small model, to try the command")
    parser.add_argument("--here", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        process.take_over()
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            found = timed(args.here, scratch, args.toy) if args.here in TIMED else values(scratch)
        print(json.dumps(found))
        return 0

    from etils import epath

    from coins_jax.core.io import files

    deadline = time.monotonic() + 60 * args.minutes
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch", "transformers")}
    results = {"python": platform.python_version(), **versions, "toy": args.toy, "parts": {}}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        print(part, file=sys.stderr, flush=True)
        start = time.monotonic()
        found = run_apart(part, args.toy, max(0, deadline - start))
        results["parts"][part] = found | {"seconds": round(time.monotonic() - start)}
        files.write_json(epath.Path(args.output), results)
    print(args.output.read_text())
    return any(found.get("failed") for found in results["parts"].values())


if __name__ == "__main__":
    sys.exit(main())
