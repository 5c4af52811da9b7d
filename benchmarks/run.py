"""Times this project beside its peers. docs/performance.md gives the method."""

import argparse
import json
import os
from pathlib import Path

from coins_jax.core import configs, runtime

NAMES = ("beam", "train_coins")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if "COINS_JAX_DATA" not in os.environ:
        parser.error("set COINS_JAX_DATA to the folder of real data; see docs/data.md")

    # Before either side starts its threads, so that both get the allocator's settings.
    runtime.configure()
    import coins
    from contest import measure

    from coins_jax.settings import Settings

    defaults = configs.read_config("coins", Path(__file__).parents[1] / "configs")
    bench = coins.Workbench(configs.build(Settings, defaults), Path(os.environ["COINS_JAX_DATA"]))
    names = [args.only] if args.only else NAMES
    rows = [measure(name, getattr(coins, name)(bench), args.rounds) for name in names]
    if args.json:
        print(json.dumps(rows, indent=2))
        return
    for row in rows:
        print(
            "{name:<12} ours {ours:.3f}, peer {peer:.3f} {unit}: {ratio:.2f}x (target {target}x)\n"
            "{0:<12} by round: {1}; our first call took {first_call_seconds:.0f} s\n"
            "{0:<12} peer: {peer_setting}; {agreement}".format(
                "", ", ".join(f"{ratio:.2f}" for ratio in row["ratio_by_round"]), **row
            )
        )


if __name__ == "__main__":
    main()
