"""The `coins-jax` command."""

import argparse
import functools
import importlib.util
import typing
from collections.abc import Sequence
from typing import Any

from coins_jax.cli import check
from coins_jax.core import process
from coins_jax.core.cli import parsing
from coins_jax.core.errors import UserError
from coins_jax.data.records import RELATIONS, RuleForm, Task
from coins_jax.evaluation import metrics
from coins_jax.evaluation.scoring import score_files


def _commands() -> parsing.Commands:
    commands = parsing.Commands(
        "coins", "Story completion with inference rules.", formats=["adapter", "peft"]
    )
    complete = commands.add_using_model(
        "complete", "Write the missing sentences of stories: JSON lines, or text on a terminal."
    )
    rules = commands.add_using_model(
        "rules", "Write the causes and effects of stories' sentences, as silver rules."
    )
    source = complete.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "story", nargs="?", help="one story, with [MASK] where sentences are missing"
    )
    source.add_argument("--input", help=parsing.SOURCE)
    rules.add_argument("--input", required=True, help=parsing.SOURCE)
    for writes in (complete, rules):
        writes.add_argument("--output", type=parsing.path, help="default: standard output")
    for relation in RELATIONS:
        complete.add_argument(
            f"--{relation}",
            nargs=2,
            action="append",
            default=[],
            metavar=("POSITION", "RULE"),
            help="a rule for the step that writes this sentence, from 1; may be repeated",
        )
    complete.add_argument(
        "--start",
        nargs=2,
        action="append",
        default=[],
        metavar=("POSITION", "WORDS"),
        help="the first words of this sentence; may be repeated",
    )
    complete.add_argument("--n_best", default=1, help="completions of each story, with scores")
    complete.add_argument("--temperature", default=0, help="above 0, sample in place of searching")
    complete.add_argument(
        "--top_p", default=1, help="sample from the likeliest tokens of this mass"
    )
    complete.add_argument("--seed", default=0, help="of sampling")
    complete.add_argument(
        "--memory", type=parsing.path, metavar="FILE.npz", help="save Mem_IR there"
    )
    which = rules.add_mutually_exclusive_group()
    which.add_argument(
        "--sentences", type=int, nargs="+", action="extend", default=[], help="from 1; default: all"
    )
    which.add_argument("--for_training", action="store_true", help="only what data.rules needs")
    evaluate = commands.add_using_model("evaluate", "Score a trained model, as JSON.")
    evaluate.add_argument("--input", help="whole stories; default: the run's test stories")
    for decodes in (complete, rules, evaluate, commands.export):
        decodes.add_argument(
            "--batch_size", type=int, default=0, help="stories that a device decodes at once"
        )

    demo = commands.add("demo", "Serve a page, on this machine only, to try a model in.")
    demo.add_argument("--model", default="starter", help=f"{parsing.MODEL}; default: %(default)s")
    demo.add_argument("--erec", metavar="MODEL", help="an EREC model, for a tab of questions")
    demo.add_argument("--port", default=7860, help="default: %(default)s")

    commands.check.add_argument("--kind", choices=check.KINDS, help="default: what it looks like")
    commands.check.add_argument(
        "--rules", choices=typing.get_args(RuleForm), help="default: general, if it has those"
    )

    score = commands.add("score", "Score any system's outputs against references, as JSON.")
    score.add_argument("--task", required=True, choices=typing.get_args(Task))
    score.add_argument("--hypotheses", required=True, help="a line each, or complete's output")
    score.add_argument(
        "--references",
        required=True,
        nargs="+",
        action="extend",
        help="a line each, or stories; each file gives one more reference",
    )

    judge = commands.add("judge", "Judge completed stories and their rules, as JSON.")
    judge.add_argument("--input", required=True, help="a workdir, or completed stories")
    judge.add_argument(
        "--verdicts", type=parsing.path, metavar="FILE", help="a line for each story"
    )
    compare = commands.add("compare", "Judge two systems on the stories that both completed.")
    compare.add_argument(
        "--input", required=True, nargs="+", action="extend", help="two, each as for judge"
    )
    compare.add_argument("--examples", type=int, default=5, help="stories that differ most to show")
    for judges in (judge, compare):
        judges.add_argument("--references", help="the whole stories, for BERTScore")

    study = commands.add("study", "Write rating sheets, or read filled ones.")
    actions = study.add_subparsers(dest="action", required=True)
    write = actions.add_parser("write", help="blinded, shuffled sheets and their instructions")
    kinds = "side_by_side", "pairwise", "relevance", "contradiction"
    write.add_argument("--kind", required=True, choices=kinds)
    write.add_argument(
        "--predictions",
        required=True,
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="workdirs, or outputs of complete; pairs set the first against each other",
    )
    write.add_argument("--output", type=parsing.path, required=True, help="a new folder")
    write.add_argument("--stories", type=int, help="default: 100, or 50 for relevance")
    write.add_argument("--raters", type=int, help="default: 3, or 1 for side_by_side")
    write.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    read = actions.add_parser("read", help="majorities and Fleiss' kappa, as JSON")
    read.add_argument(
        "--study", type=parsing.path, required=True, help="the folder that was written"
    )
    read.add_argument("--input", help="a folder of the filled sheets; default: the study's own")
    return commands


def _dispatch(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.command == "score":
        return score_files(args.task, args.hypotheses, *args.references)
    if args.command == "check":
        return check.check(args.input, args.kind, args.test, args.rules)
    if args.command == "report":
        from coins_jax.pipeline import report

        process.take_over()
        parsing.write_report(functools.partial(report.render, judge=True), args)
        return None
    if args.command in ("judge", "compare"):
        from coins_jax.cli import judge

        return judge.run(args)
    if args.command == "demo":
        if not importlib.util.find_spec("gradio"):
            raise UserError("the demo needs Gradio; pip install -c constraints.txt '.[demo]'")
        from coins_jax.cli import demo

        process.take_over()
        demo.serve(args.model, args.erec, args.port)
        return None
    if args.command == "study":
        from coins_jax.cli import study

        return study.run(args)
    if args.command == "sweep":
        from coins_jax.core.sweeps.command import sweep
        from coins_jax.settings import Settings

        sweep(args, "coins", Settings, metrics.scorer)
        return None

    # Imported late, so that help and `score` start without JAX.
    from coins_jax.cli import commands, display

    process.take_over()
    if args.command == "evaluate":
        return commands.evaluate(args.model, args.input, args.dtype, args.batch_size)
    if args.command in ("complete", "rules"):
        {"complete": commands.complete, "rules": commands.rules}[args.command](args)
        return None

    from coins_jax.core.cli import commands as shared
    from coins_jax.pipeline import assembly, export, selfcheck

    if args.command == "export":
        method = commands.open_model(args.model, args.dtype, args.batch_size).method
        export.write(method, args.format, args.output)
    elif args.command == "selfcheck":
        shared.check(args, assembly.build, selfcheck.findings())
    else:
        shared.train(args, assembly.build, display.show_results)
    return None


def main(argv: Sequence[str] | None = None) -> int:
    return parsing.exit_status(lambda: _dispatch(_commands().parse(argv)))
