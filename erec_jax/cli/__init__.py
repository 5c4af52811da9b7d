"""The `erec-jax` command."""

import argparse
import dataclasses
import typing
from collections.abc import Sequence
from typing import Any

from coins_jax.core import configs
from coins_jax.core.cli import parsing
from erec_jax.cli import check
from erec_jax.data.events import TaggerName
from erec_jax.data.records import Task
from erec_jax.graph.settings import Embedding


def _commands() -> parsing.Commands:
    commands = parsing.Commands(
        "erec", "Causal choice and story endings with event-graph embeddings."
    )
    events = commands.add("events", "Find the verbs of sentences, as JSON lines.")
    events.add_argument("--input", required=True, help=f"a sentence a line: {parsing.SOURCE}")

    graph = commands.add("graph", "Count the verbs of causal pairs: cause TAB effect TAB count.")
    graph.add_argument("--pairs", required=True, nargs="+", action="extend", help=parsing.SOURCE)
    graph.add_argument(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        help="questions whose pairs to leave out",
    )
    graph.add_argument(
        "--task", choices=typing.get_args(Task), default="copa", help="sct also reads running text"
    )
    for tags in (events, graph, commands.check):
        tags.add_argument("--tagger", choices=typing.get_args(TaggerName), default="textblob")

    embed = commands.add("embed", "Give each node of a graph a vector, in a .npz file.")
    embed.add_argument("--graph", required=True, help=f"edges: {parsing.SOURCE}")
    embed.add_argument("--vocabulary", default="", help="lines of `id token`, if nodes are ids")
    embed.add_argument("--output", type=parsing.path, required=True)
    embed.add_argument("--seed", default=0, help="default: %(default)s")
    for field in dataclasses.fields(Embedding):
        choices = typing.get_args(field.type) if isinstance(field.default, str) else None
        embed.add_argument(
            f"--{field.name}", default=field.default, choices=choices, help="default: %(default)s"
        )

    predict = commands.add_using_model(
        "predict", "Answer questions: JSON lines, or text on a terminal."
    )
    predict.add_argument("--input", required=True, help=parsing.SOURCE)
    predict.add_argument(
        "--explain", action="store_true", help="add each word's and event's effect"
    )
    for writes in (events, graph, predict):
        writes.add_argument("--output", type=parsing.path, help="default: standard output")
    evaluate = commands.add_using_model("evaluate", "Score a trained model, as JSON.")
    evaluate.add_argument("--input", help="questions with answers; default: the run's test set")

    near = commands.add("neighbours", "List the events nearest to some verbs, as JSON.")
    near.add_argument(
        "--model", type=parsing.path, required=True, help="a run, or a file of vectors"
    )
    near.add_argument("--count", type=int, default=10, help="default: %(default)s")
    near.add_argument("verbs", nargs="+")
    commands.check.add_argument("--kind", choices=check.KINDS, help="default: what it looks like")
    commands.check.add_argument(
        "--task",
        choices=typing.get_args(Task),
        help="default: sct for stories with endings, or else copa",
    )
    return commands


def _dispatch(args: argparse.Namespace) -> dict[str, Any] | None:
    # Imports are late, so that each command waits only for the libraries that it uses.
    if args.command == "check":
        return check.check(args.input, args.kind, args.test, args.task, args.tagger)
    if args.command == "report":
        from erec_jax.pipeline import report

        parsing.write_report(report.render, args)
        return None
    if args.command in ("events", "graph", "embed"):
        from erec_jax.cli import graph as graph_commands

        if args.command == "events":
            graph_commands.events(args.input, args.output, args.tagger)
        elif args.command == "graph":
            graph_commands.graph(args.pairs, args.exclude, args.output, args.task, args.tagger)
        else:
            values = {
                field.name: getattr(args, field.name) for field in dataclasses.fields(Embedding)
            }
            settings, seed = (
                configs.build(Embedding, values),
                configs.checked(configs.Count, "seed", args.seed),
            )
            graph_commands.embed(args.graph, args.vocabulary, args.output, settings, seed)
        return None

    if args.command == "sweep":
        from coins_jax.core.sweeps.command import sweep
        from erec_jax.settings import Settings

        sweep(args, "erec", Settings, lambda kind: lambda sums: {kind: 100 * sums[0] / sums[1]})
        return None

    from coins_jax.core import process
    from erec_jax.cli import commands

    process.take_over()
    if args.command == "evaluate":
        return commands.evaluate(args.model, args.input, args.dtype)
    if args.command == "predict":
        commands.predict(args.model, args.input, args.output, args.dtype, args.explain)
        return None
    if args.command == "neighbours":
        return commands.neighbours(args.model, args.verbs, args.count)

    from coins_jax.core.cli import commands as shared
    from erec_jax.pipeline import assembly, export

    if args.command == "export":
        export.write(args.model, args.format, args.output, args.dtype)
    elif args.command == "selfcheck":
        shared.check(args, assembly.build)
    else:
        shared.train(args, assembly.build, commands.show_results)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    return parsing.exit_status(lambda: _dispatch(_commands().parse(argv)))
