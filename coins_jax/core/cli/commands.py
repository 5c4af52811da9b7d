"""`train` and `selfcheck`, which are the same for both systems. Importing this imports JAX."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.parallel import hosts
from coins_jax.core.workflow import dry_run, selfcheck
from coins_jax.core.workflow.pipeline import Build
from coins_jax.core.workflow.stages import REPORT


def _join_hosts(args: argparse.Namespace) -> None:
    # Nothing looks for a cluster unless asked to.
    if args.distributed or args.coordinator:
        hosts.connect(args.coordinator, args.num_processes, args.process_id)
    elif (args.num_processes, args.process_id) != (None, None):
        raise UserError("--num_processes and --process_id need --coordinator=HOST:PORT; add it")


def train(
    args: argparse.Namespace, build: Build, show: Callable[[Mapping[str, Any], Path], None]
) -> None:
    if args.dry_run:
        target = dry_run.Target(args.accelerator, args.devices)
        plan = dry_run.plan(
            build, args.values, args.workdir, target, redo=args.redo, reuse=args.reuse
        )
        print(*plan.lines(), sep="\n")
        return
    _join_hosts(args)
    pipeline = build(args.values, args.workdir, 0)
    with hosts.catching_sigterm():
        results = pipeline.execute(
            args.workdir, redo=args.redo, reuse=args.reuse, shared=args.shared
        )
    if hosts.is_leader():
        show(results, args.workdir)
        print(f"\nCurves, scores and every test item are in {args.workdir / REPORT}")


def check(args: argparse.Namespace, build: Build, more: Iterable[selfcheck.Finding] = ()) -> None:
    _join_hosts(args)
    selfcheck.run(build, args.values, args.workdir, more)
