"""The page: a run's facts, scores and curves, and the items that its system lays out."""

import importlib.resources
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jinja2
from etils.epath import Path

from coins_jax.core import config_files, configs
from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.reporting.charts import charts
from coins_jax.core.workflow import stages

# Sections of the settings in which a run may differ from a published row.
_FREE = "data", "analyses"


class Span(NamedTuple):
    text: str
    mark: Literal["", "event", "unknown"] = ""


class Line(NamedTuple):
    kind: Literal["given", "written", "gold", "rule", "right", "wrong"]
    label: str
    spans: Sequence[Span]


class Item(NamedTuple):
    title: str
    lines: Sequence[Line]


class Score(NamedTuple):
    section: str
    key: str
    name: str
    value: float
    interval: Sequence[float] | None
    published: float | None


def read_results(workdir: Path, system: str) -> dict[str, Any]:
    stages.read_run_config(workdir, system)
    if not (workdir / stages.RESULTS).exists():
        raise UserError(f"{workdir} holds no results; name the workdir of a finished `train`")
    return files.read_json(workdir / stages.RESULTS)


def _scores(
    results: Mapping[str, Any], settings: Mapping[str, Any], tables: Sequence[str]
) -> Iterator[Score]:
    """Beside each, the figure of the published row that has this run's settings."""
    published: dict[tuple[str, str], float | None] = {}
    headings: dict[str, str] = {}
    for table in map(config_files.read_config, tables):
        headings |= dict(table["columns"])
        for row in (row for row in table["rows"] if {"settings", "published"} <= row.keys()):
            wanted = {k: v for k, v in row["settings"].items() if k.split(".")[0] not in _FREE}
            if wanted.items() <= settings.items():
                for (key, _), figure in zip(table["columns"], row["published"], strict=False):
                    published.setdefault((row.get("section", "test"), key), figure)
    for section, intervals in results["intervals"].items():
        for key, value in results[section].items():
            figure = published.get((section, key))
            yield Score(section, key, headings.get(key, key), value, intervals.get(key), figure)


def render(
    workdir: Path,
    results: Mapping[str, Any],
    tables: Sequence[str],
    items: Sequence[Item],
    *,
    beside: Sequence[str] = (),
    labels: Mapping[str, str] = {},
    **texts: str,
) -> str:
    """`tables` name the configs with the paper's figures. The sections `beside` stand by `test`."""
    settings = dict(configs.flatten(stages.read_run_config(workdir)["settings"]))
    template = (importlib.resources.files(__package__) / "page.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        texts,
        beside={name: results[name] for name in beside},
        labels=labels,
        run=results["run"],
        data=results["data"],
        scores=[row for row in _scores(results, settings, tables) if row.section not in beside],
        charts=[chart for stage in results["stages"] for chart in charts(workdir / stage)],
        items=items,
    )
