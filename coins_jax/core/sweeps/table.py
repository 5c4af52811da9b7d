"""A table's figures from its finished runs, and notes on how they came about."""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils.epath import Path

from coins_jax.core import configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.reporting import statistics
from coins_jax.core.reporting.statistics import Counts, Difference, Scorer, Section
from coins_jax.core.sweeps.plan import Plan, Row
from coins_jax.core.workflow import stages

# From a config and overrides to every setting, by dotted key.
Resolver = Callable[[str, dict[str, Any]], dict[str, Any]]


class Finished(NamedTuple):
    settings: dict[str, Any]
    results: dict[str, Any]
    sections: dict[str, Section]


@dataclasses.dataclass(frozen=True)
class Cell:
    published: float | None
    values: Sequence[float] = ()
    interval: Sequence[float] = ()
    # From the row that this one is tested against.
    difference: Difference | None = None

    @property
    def mean(self) -> float | None:
        return float(np.mean(self.values)) if self.values else None


class Line(NamedTuple):
    name: str
    # Sizes of the training and the test set.
    sizes: Sequence[int]
    runs: int
    against: str
    remark: str
    cells: dict[str, Cell]


class Table(NamedTuple):
    title: str
    columns: Mapping[str, str]
    lines: list[Line]
    notes: list[str]


def _is_given(key: str, value: Any) -> bool:
    """Whether a setting says where data is or how the machine is used, or is left to the run."""
    is_path = key.startswith("data.") and key != "data.split" and isinstance(value, str | bool)
    return is_path or (key != "dtype" and value == "auto") or key.startswith(configs.MACHINE)


def _read(workdir: Path, wanted: Mapping[str, Any]) -> Finished | str:
    """A run, or why it cannot stand in the table."""
    if not (workdir / stages.RESULTS).exists():
        return "not finished"
    settings = dict(configs.flatten(stages.read_run_config(workdir)["settings"]))
    if any(settings.get(k) != value for k, value in wanted.items() if not _is_given(k, value)):
        return "made with other settings"
    results = files.read_json(workdir / stages.RESULTS)
    return Finished(
        settings, results, files.read_json(workdir / [*results["stages"]][-1] / stages.COUNTS)
    )


def collect(
    plan: Plan,
    wanted: Mapping[Path, Mapping[str, Any]],
    failed: Collection[Path],
    resolve: Resolver,
    scorer: Callable[[str], Scorer],
) -> Table:
    """`wanted` has the settings that each workdir should hold."""
    found = {path: "failed" if path in failed else _read(path, wanted[path]) for path in wanted}
    runs, remarks = collections.defaultdict(list), collections.defaultdict(list)
    for row in plan.rows:
        outcomes = [found[job.workdir] for job in plan.jobs.get(row.name, ())]
        finished = [each for each in outcomes if isinstance(each, Finished)]
        runs[row.name] = [run for run in finished if row.section in run.sections]
        reasons = collections.Counter(each for each in outcomes if isinstance(each, str))
        reasons[f"without {row.section} scores"] = len(finished) - len(runs[row.name])
        if len({_data_of(run, row) for run in runs[row.name]}) > 1:
            reasons["on data that differ"], runs[row.name] = len(runs[row.name]), []
        remarks[row.name] = [f"{count} {reason}" for reason, count in reasons.items() if count]
        if row.name not in plan.jobs:
            remarks[row.name].append(plan.left_out.get(row.name, "quoted only"))

    def counts(row: Row, metric: str) -> tuple[list[Counts], Scorer | None]:
        sections = [run.sections[row.section] for run in runs[row.name]]
        for kind, rows in sections[0]["counts"].items() if sections else ():
            if metric in scorer(kind)(np.sum(rows, axis=0).tolist()):
                having = (each for each in sections if kind in each["counts"])
                return [Counts(s["keys"], np.array(s["counts"][kind])) for s in having], scorer(
                    kind
                )
        return [], None

    def cell(row: Row, other: Row | None, metric: str, published: float | None) -> Cell:
        scored = [run.results for run in runs[row.name] if metric in run.results[row.section]]
        if not (values := [results[row.section][metric] for results in scored]):
            return Cell(published)
        (ours, score), theirs = counts(row, metric), counts(other, metric)[0] if other else []
        interval = scored[0]["intervals"][row.section].get(metric, ())
        if len(values) > 1 and score:
            interval = statistics.paired_bootstrap(ours, [], lambda s: score(s)[metric]).interval
        elif len(set(values)) > 1:
            interval = statistics.welch(values).interval
        if not (score and theirs):
            return Cell(published, values, interval)
        try:
            difference = statistics.paired_bootstrap(ours, theirs, lambda sums: score(sums)[metric])
        except UserError:
            remarks[row.name].append("no paired test, as the test sets differ")
            return Cell(published, values, interval)
        return Cell(published, values, interval, difference)

    def line(row: Row) -> Line:
        against, mine = row.against or plan.against, runs[row.name]
        other = next((each for each in plan.rows if each.name == against != row.name), None)
        figures = dict(zip(plan.columns, row.published, strict=False))
        cells = {metric: cell(row, other, metric, figures.get(metric)) for metric in plan.columns}
        sizes = (
            [_size(mine[0], "train"), len(mine[0].sections[row.section]["keys"])] if mine else []
        )
        tested = against * any(each.difference for each in cells.values())
        return Line(
            row.name, sizes, len(mine), tested, "; ".join(dict.fromkeys(remarks[row.name])), cells
        )

    lines, shown = list(map(line, plan.rows)), {name: each for name, each in runs.items() if each}
    notes = [*_method_notes(plan, lines, shown), *_departures(plan, shown, resolve), *plan.notes]
    return Table(plan.title, plan.columns, lines, notes)


def _data_of(run: Finished, row: Row) -> str:
    return repr((run.results["data"]["splits"], sorted(run.sections[row.section]["keys"])))


def _size(run: Finished, split: str) -> int:
    return run.results["data"]["splits"][split]["size"]


def _method_notes(
    plan: Plan, lines: Sequence[Line], runs: Mapping[str, Sequence[Finished]]
) -> Iterator[str]:
    results = [run.results for each in runs.values() for run in each]
    if any(each["data"]["bundled_sample"] for each in results):
        yield "These runs used the bundled, model-written sample, so their scores mean nothing."
    yield (
        "Each cell has our mean, its 95% interval, and the paper's figure in square brackets. The "
        "interval counts the choice of test items and, in a row of several runs, of seeds."
    )
    by_other = collections.defaultdict(list)
    for line in lines:
        by_other[line.against].append(line.name)
    for other, names in by_other.items():
        if other:
            yield (
                f"p is two-sided and counts the same, with the test items paired, against {other}"
                + f" (for {', '.join(names)})" * (other != plan.against)
                + ". It is not corrected for many tests."
            )
    trained = [[name for name, s in each["stages"].items() if "steps" in s] for each in results]
    last = dict.fromkeys(names[-1] for names in trained)
    earlier = dict.fromkeys(
        name
        for each, names in zip(results, trained, strict=True)
        for name in [*each["stages"]][: [*each["stages"]].index(names[-1])]
    )
    seeds = ", ".join(map(str, plan.seeds))
    if plan.reseeds_all and last:
        yield f"Seeds: {seeds}. Every stage was reseeded: {', '.join([*earlier, *last])}."
    elif last:
        shared = f" Run once and shared by all seeds: {', '.join(earlier)}." * bool(earlier)
        yield f"Seeds: {seeds}. Reseeded: {', '.join(last)}.{shared}"
    if len({stage["code"] for each in results for stage in each["stages"].values()}) > 1:
        yield "The stages were made by more than one version of the code; see each results.json."


def _departures(
    plan: Plan, runs: Mapping[str, Sequence[Finished]], resolve: Resolver
) -> Iterator[str]:
    """Where the data's sizes and the settings are not the paper's."""
    changes = collections.defaultdict(list)
    for row in (row for row in plan.rows if row.name in runs):
        # A job has the row's settings with the table's inputs filled in.
        own = {key: plan.jobs[row.name][0].overrides[key] for key in row.settings or ()}
        run, paper = runs[row.name][0], resolve(f"{plan.system}:paper", own)
        for split, size in plan.paper_sizes.items():
            if _size(run, split) != size:
                changes[f"{split} set of {_size(run, split):,} ({size:,})"].append(row.name)
        for key, value in run.settings.items():
            is_ours = _is_given(key, value) or key.endswith("seed") or key.startswith("data.max_t")
            if not is_ours and value != paper.get(key, value):
                changes[f"{key}={value} ({paper[key]})"].append(row.name)
    by_rows = collections.defaultdict(list)
    for change, names in changes.items():
        by_rows["all rows" if len(names) == len(runs) else ", ".join(names)].append(change)
    for which, listed in by_rows.items():
        yield f"Unlike the paper's protocol (in brackets), for {which}: {'; '.join(listed)}."
