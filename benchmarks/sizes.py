"""Enters runs of the sweep `coins_gain` in the table of docs/results.md, and draws its figure.

The table is the record, so runs of different days and machines add up.
"""

import argparse
import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from coins_jax.core.config_files import read_config
from coins_jax.core.configs import flatten
from coins_jax.core.io.files import read_json

PAGE = Path(__file__).parents[1] / "docs/results.md"
KEYS = "Task", "Model", "Training stories", "Test stories"
SCORES = {"PPL": "ppl", "BLEU-1": "bleu1", "BLEU-2": "bleu2", "Words": "words"}
SCORES |= {"Restates": "restates", "Coherent": "coherent"}
COLUMNS = *KEYS, *SCORES, "Judged"
TABLE = re.compile(r"^\| Task \| Model \|.*\n.*\n((?:\|.*\n)*)", re.M)
TASKS = {"NSC": ("coins_table4", "the middle"), "SEG": ("coins_table9", "the ending")}
COPY = "Copying the neighbours"
# The models that are drawn, in colours that the colour-blind can tell apart.
COLOURS = {
    "GPT-2": "#0072b2",
    "GPT-2, stepwise": "#009e73",
    "COINS (SR)": "#d55e00",
    "COINS (GR)": "#e69f00",
    "Default recipe": "#cc79a7",
    "Default recipe, SmolLM2": "#000000",
}
Line = dict[str, str]


def cell(scores: Mapping[str, float], intervals: Mapping[str, Any], name: str) -> str:
    if name not in scores:
        return ""
    bounds = " ({:.1f}\u2013{:.1f})".format(*intervals[name]) if name in intervals else ""
    return f"{scores[name]:.1f}{bounds}"


def numbers(text: str) -> list[float]:
    return [float(each) for each in re.findall(r"[\d.]+", text.replace(",", ""))]


def lines_of(workdir: Path, rows: list[dict]) -> Iterator[Line]:
    """One for each of the sweep's `rows` that this run fills."""
    results = read_json(workdir / "results.json")
    settings = dict(flatten(read_json(workdir / "config.json")["settings"]))
    fitting = [row["settings"] for row in rows if "settings" in row]
    # If a run fits several rows, it belongs to the one that says most.
    own = max((each for each in fitting if each.items() <= settings.items()), key=len, default={})
    if not own:
        raise SystemExit(f"{workdir} has the settings of no row; name runs of the sweep coins_gain")
    sizes = {name: f"{split['size']:,}" for name, split in results["data"]["splits"].items()}
    for row in (row for row in rows if row.get("settings") == own or row["name"] == COPY):
        section = row.get("section", "test")
        scores, intervals, judged = results[section], results["intervals"][section], ""
        if section == "oracle":
            # The run keeps this perplexity with its own scores.
            scores = scores | {"ppl": results["test"]["ppl_oracle"]}
            intervals = intervals | {"ppl": results["intervals"]["test"]["ppl_oracle"]}
        if section == "test" and (workdir / "judge.json").exists():
            verdict = read_json(workdir / "judge.json")
            scores, intervals = scores | verdict, intervals | verdict["intervals"]
            judged = f"{verdict['stories']:,}"
        train = sizes["train"] * (row["name"] != COPY)
        keys = results["run"]["task"].upper(), row["name"], train, sizes["test"]
        cells = (cell(scores, intervals, name) for name in SCORES.values())
        yield dict(zip(COLUMNS, (*keys, *cells, judged), strict=True))


def entered(page: str, workdirs: list[Path]) -> tuple[str, list[Line]]:
    """The page with these runs in its table, each in place of any like it, and the whole table."""
    table, rows = TABLE.search(page), read_config("coins_gain")["rows"]
    old = (map(str.strip, text[1:-1].split("|")) for text in table[1].splitlines())
    new = (line for workdir in workdirs for line in lines_of(workdir, rows))
    order = [row["name"] for row in rows]

    def place(line: Line) -> tuple:
        sizes = (tuple(numbers(line[key])) for key in KEYS[2:])
        return line["Task"], order.index(line["Model"]), *sizes

    every = itertools.chain((dict(zip(COLUMNS, each, strict=True)) for each in old), new)
    lines = sorted({place(line): line for line in every}.values(), key=place)
    text = "".join(f"| {' | '.join(line.values())} |\n" for line in lines)
    return page[: table.start(1)] + text + page[table.end(1) :], lines


def draw(axes: Axes, lines: list[Line], task: str, score: str) -> None:
    lines = [line for line in lines if line["Task"] == task and line[score]]
    for model, colour in COLOURS.items():
        own = (line for line in lines if line["Model"] == model)
        if points := [numbers(f"{line['Training stories']} {line[score]}") for line in own]:
            size, value, *_ = zip(*points, strict=True)
            errors = zip(*((v - low, high - v) for _, v, low, high in points), strict=True)
            axes.errorbar(size, value, [*errors], fmt="o-", color=colour, capsize=3, label=model)
    for line in [line for line in lines if line["Model"] == COPY][:1]:
        axes.axhline(numbers(line[score])[0], color="grey", linestyle=":", label=COPY)

    paper = read_config(TASKS[task][0])
    for row in (row for row in paper["rows"] if row["name"] in COLOURS):
        published = dict(zip(dict(paper["columns"]), row["published"], strict=False))
        if value := published.get(SCORES[score]):
            size, name = dict(paper["paper_sizes"])["train"], row["name"]
            axes.plot(size, value, "*", color=COLOURS[name], ms=12, label=f"{name}, published")
    axes.set(xscale="log", xlim=(700, 140_000), title=f"{task}, {TASKS[task][1]}: {score}")
    axes.set_xticks([1_000, 3_000, 10_000, 30_000, 90_000], ["1k", "3k", "10k", "30k", "90k"])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def figure(lines: list[Line]) -> Figure:
    whole, scores = Figure((10, 6), layout="constrained"), ("BLEU-1", "BLEU-2", "Coherent")
    legend = {}
    panels = whole.subplots(len(TASKS), len(scores)).flat
    for axes, (task, score) in zip(panels, itertools.product(TASKS, scores), strict=True):
        draw(axes, lines, task, score)
        handles, labels = axes.get_legend_handles_labels()
        legend |= zip(labels, handles, strict=True)
        axes.set_xlabel("Training stories" * (task == [*TASKS][-1]))
    names = sorted(legend)
    whole.legend(
        [*map(legend.get, names)], names, loc="outside lower center", ncols=4, frameon=False
    )
    return whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdirs", nargs="*", type=Path, help="finished runs of the sweep")
    parser.add_argument("--page", type=Path, default=PAGE)
    args = parser.parse_args()
    page, lines = entered(args.page.read_text(), args.workdirs)
    figure(lines).savefig(args.page.with_name("sizes.png"), dpi=110)
    args.page.write_text(page)


if __name__ == "__main__":
    main()
