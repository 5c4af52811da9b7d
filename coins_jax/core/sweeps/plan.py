"""From a table's config and the command's flags to its rows and their runs."""

import argparse
import collections
import dataclasses
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils.epath import Path

from coins_jax.core import config_files
from coins_jax.core.errors import UserError
from coins_jax.core.io import files

_INPUTS = "inputs."


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    # What its runs change in the system's config. Without any, the row only quotes the paper or,
    # if it names a section, reads that from the runs of the first row that has some.
    settings: Mapping[str, Any] | None = None
    # The paper's figure for each column, or None.
    published: Sequence[float | None] = ()
    # The part of results.json that holds its scores.
    section: str = "test"
    # The row that it is tested against, if not the table's.
    against: str = ""


class Job(NamedTuple):
    """One run of `train`."""

    workdir: Path
    overrides: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    title: str
    system: str
    # The system's config, and this sweep's preset of it.
    base: str
    preset: str
    # Each metric's heading.
    columns: Mapping[str, str]
    against: str
    notes: Sequence[str]
    paper_sizes: Mapping[str, int]
    rows: Sequence[Row]
    # By row name: its run for each seed, or why it has none.
    jobs: Mapping[str, Sequence[Job]]
    left_out: Mapping[str, str]
    seeds: Sequence[int]
    reseeds_all: bool
    root: Path
    # The folder of stages that runs have in common.
    shared: Path

    @property
    def config(self) -> str:
        return f"{self.base}:{self.preset}" if self.preset else self.base

    @property
    def all_jobs(self) -> list[Job]:
        """Seed by seed, so that the table fills up evenly."""
        by_seed = zip(*self.jobs.values(), strict=True)
        return list({job.workdir: job for jobs in by_seed for job in jobs}.values())


def _numbers(flag: str, text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not (parts and all(map(str.isdecimal, parts))):
        raise UserError(f"--{flag}={text} is not allowed; give whole numbers, as --{flag}=1,2")
    return list(dict.fromkeys(map(int, parts)))


def _table(spec: str, system: str, inputs: Mapping[str, str]) -> dict[str, Any]:
    table = config_files.read_config(spec)
    if "rows" not in table:
        raise UserError(f"--config={spec} is no table; name one such as {system}_table4")
    if table["system"] != system:
        raise UserError(f"--config={spec} is a table of {table['system']}-jax; use that command")
    for key in inputs.keys() - table.keys():
        known = ", ".join(each for each in table if each.startswith(_INPUTS)) or "no inputs"
        raise UserError(f"unknown config key {key}; this table takes {known}")
    return {**table, **inputs}


def make(args: argparse.Namespace, system: str) -> Plan:
    inputs = {key: value for key, value in args.overrides.items() if key.startswith(_INPUTS)}
    overrides = {key: value for key, value in args.overrides.items() if key not in inputs}
    table, (file, preset) = (
        _table(args.config, system, inputs),
        config_files.split_spec(args.config),
    )
    overrides = dict(table.get("defaults", ())) | overrides
    paths = {key.removeprefix(_INPUTS): v for key, v in table.items() if key.startswith(_INPUTS)}
    name, seeds, rows = (
        Path(file).stem,
        _numbers("seeds", args.seeds),
        [Row(**r) for r in table["rows"]],
    )
    for twice, count in collections.Counter(row.name for row in rows).items():
        if count > 1:
            raise UserError(f"{file}: {count} rows are named {twice}; give each its own name")
    chosen = _numbers("rows", args.rows) if args.rows else range(1, len(rows) + 1)
    if not all(1 <= number <= len(rows) for number in chosen):
        raise UserError(f"--rows={args.rows} is not allowed; this table has rows 1 to {len(rows)}")

    # A row must be what its name says, whatever the flags.
    distinct = [row.settings for row in rows if row.settings is not None]
    for key in overrides.keys() & {"seed", *(key for each in distinct for key in each)}:
        raise UserError(f"the table sets {key} for its runs; use --seeds, or edit a copy of {name}")

    jobs, left_out = {}, {}
    for number, row in enumerate(rows, start=1):
        if row.settings is None:
            continue
        templates = {key: string.Template(str(value)) for key, value in row.settings.items()}
        needed = [each for template in templates.values() for each in template.get_identifiers()]
        if lacking := [_INPUTS + each for each in needed if not paths[each]]:
            left_out[row.name] = f"needs {' and '.join(lacking)}"
        elif number not in chosen:
            left_out[row.name] = "not chosen"
        else:
            own = {key: template.substitute(paths) for key, template in templates.items()}
            folder = args.workdir / name / _folder_name(row, rows)
            jobs[row.name] = [
                Job(folder / f"seed{seed}", overrides | own | _seeded(seed, args.reseed == "all"))
                for seed in seeds
            ]
    if not jobs:
        raise UserError(f"no row of {name} can run: {', '.join(sorted({*left_out.values()}))}")
    first = next(row for row in rows if row.name in jobs)
    for at, row in enumerate(rows):
        if row.settings is None and row.section != Row.section:
            rows[at], jobs[row.name] = (
                dataclasses.replace(row, settings=first.settings),
                jobs[first.name],
            )
    return Plan(
        name=name,
        title=table["title"],
        system=system,
        base=table.get("base", system),
        preset=preset or table.get("preset", ""),
        columns=dict(table["columns"]),
        against=table["against"],
        notes=table.get("notes", ()),
        paper_sizes=dict(table.get("paper_sizes", ())),
        rows=rows,
        jobs=jobs,
        left_out=left_out,
        seeds=seeds,
        reseeds_all=args.reseed == "all",
        root=args.workdir,
        shared=args.shared or args.workdir / "stages",
    )


def _folder_name(row: Row, rows: Sequence[Row]) -> str:
    """Rows share a folder exactly if they share their settings, and so read sections of one run."""

    def plain(settings: Mapping[str, Any] | None) -> str:
        first = next(each.name for each in rows if each.settings == settings)
        return re.sub(r"\W+", "-", first.lower()).strip("-")

    name = plain(row.settings)
    owner = next(r for r in rows if r.settings is not None and plain(r.settings) == name)
    if name and owner.settings == row.settings:
        return name
    return f"{name or 'row'}.{files.hash_texts([repr(sorted((row.settings or {}).items()))])[:8]}"


def _seeded(seed: int, upstream_too: bool) -> dict[str, int]:
    return dict.fromkeys(("seed", "upstream_seed")[: 1 + upstream_too], seed)
