"""The `sweep` command. Each run is a process of its own, so that none can take the others down."""

import argparse
import dataclasses
import logging
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from coins_jax.core import config_files, configs
from coins_jax.core.errors import Stopped, UserError
from coins_jax.core.io import files
from coins_jax.core.reporting.statistics import Scorer
from coins_jax.core.sweeps import formats, plan, table
from coins_jax.core.sweeps.plan import Job, Plan
from coins_jax.core.workflow.stages import Stage

logger = logging.getLogger(__name__)

_STOPPED, _INTERRUPTED = 128 + signal.SIGTERM, 128 + signal.SIGINT


def sweep(
    args: argparse.Namespace, system: str, settings: type, scorer: Callable[[str], Scorer]
) -> None:
    """`settings` is the system's dataclass, and `scorer` knows each kind of its counts."""
    if not 0 <= args.index < args.machines:
        raise UserError(f"--index={args.index} is not allowed; give 0 to --machines less 1")
    planned = plan.make(args, system)

    def resolved(config: str, overrides: dict[str, Any]) -> dict[str, Any]:
        built: Any = config_files.to_settings(
            settings, system, config_files.read_config(config, overrides)
        )
        return dict(configs.flatten(dataclasses.asdict(built)))

    # A mistyped key stops the sweep before its first run.
    wanted = {job.workdir: resolved(planned.config, job.overrides) for job in planned.all_jobs}
    mine = [] if args.table_only else planned.all_jobs[args.index :: args.machines]
    if args.dry_run:
        return _dry_run(args, planned, mine)
    failed = []
    for number, job in enumerate(mine, start=1):
        logger.info("\nRun %d of %d: %s", number, len(mine), job.workdir)
        if not _train(planned, job, args.reuse):
            failed.append(job.workdir)

    found = table.collect(planned, wanted, failed, resolved, scorer)
    (folder := planned.root / planned.name).mkdir(parents=True, exist_ok=True)
    for name, write in formats.FILES.items():
        with files.replacing(folder / name) as file:
            file.write(write(found))
    print(formats.markdown(found), end="")
    logger.info("Written to %s: %s", folder, ", ".join(formats.FILES))
    if failed:
        raise UserError(
            f"{len(failed)} of {len(mine)} runs failed, the first in {failed[0]}; "
            "mend what its error above names, and run the same command again"
        )


def _dry_run(args: argparse.Namespace, planned: Plan, jobs: Sequence[Job]) -> None:
    """Plans each row's first run, and any other that has begun. Its other seeds are alike."""
    # Late, because the sweep itself must leave the devices to its runs.
    from coins_jax.core.parallel.loads import duration
    from coins_jax.core.workflow import dry_run

    build = pkgutil.resolve_name(f"{planned.system}_jax.pipeline.assembly:build")
    target, seconds = dry_run.Target(args.accelerator, args.devices), 0.0
    fresh: dict[object, dry_run.Plan] = {}
    for job in jobs:
        if (found := fresh.get(job.workdir.parent)) and not job.workdir.exists():
            shared = [] if planned.reseeds_all else [p for p in found.pending if _any_seed(p.stage)]
            seconds += sum(each.seconds or 0 for each in found.pending if each not in shared)
            continue
        values = config_files.read_config(planned.config, job.overrides)
        try:
            found = dry_run.plan(build, values, job.workdir, target, reuse=args.reuse)
        except UserError as error:
            raise UserError(f"the run in {job.workdir}: {error}") from error
        print(f"== {job.workdir}", *found.lines(), "", sep="\n", flush=True)
        seconds += sum(each.seconds or 0 for each in found.pending)
        if not job.workdir.exists():
            fresh[job.workdir.parent] = found
    for name, reason in planned.left_out.items():
        print(f"Left out: {name} ({reason})")
    is_timed = args.accelerator or not args.devices
    total = f": {duration(seconds)} (estimate), or less if rows share stages" * bool(is_timed)
    print(f"{len(jobs)} run(s){total}")


def _any_seed(stage: Stage) -> bool:
    return "seed" in stage.ignores


def _train(planned: Plan, job: Job, reuse: bool) -> bool:
    command = [
        *(sys.executable, "-P", "-m", f"{planned.system}_jax", "train"),
        f"--config={planned.config}",
        f"--workdir={job.workdir}",
        f"--shared={planned.shared}",
        *(f"--config.{key}={value}" for key, value in job.overrides.items()),
        *["--reuse"] * reuse,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        told = []

        def pass_on(number: int, _: object) -> None:
            told.append(number)
            process.terminate()

        before = signal.signal(signal.SIGTERM, pass_on)
        try:
            status = process.wait()
        finally:
            signal.signal(signal.SIGTERM, before)
    if told or status == _STOPPED:
        raise Stopped
    if status == _INTERRUPTED:
        raise KeyboardInterrupt
    if status < 0:
        logger.error("error: the run was killed by %s", signal.Signals(-status).name)
    return not status
