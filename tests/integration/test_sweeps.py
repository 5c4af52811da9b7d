"""The `sweep` command and the shipped tables."""

import csv
import io
import re

import numpy as np
import pytest
from runs import ROOT, Process, read
from scipy import stats

import coins_jax.cli
import erec_jax.cli
from coins_jax.core.config_files import read_config
from coins_jax.core.sweeps import command, plan

TABLES = sorted(path.stem for path in (ROOT / "configs").glob("*_table*.py"))
OWN = """
from ml_collections import ConfigDict

def get_config(preset=""):
    config = ConfigDict(dict(system="erec", title="50% & more", against="BERT"))
    config.columns = [("accuracy", "Accuracy")]
    config.inputs = {"graph": "", "few": "9"}
    config.rows = [
        dict(name="BERT", settings={"method": "bert"}, published=[75.4]),
        dict(name="=Causal | BERT", settings={"method": "causal_bert"}),
        dict(name="Fewer questions", settings={"method": "bert", "data.max_test": "$few"}),
        dict(name="Broken", settings={"model": "/no/such/model"}),
        dict(name="Own graph", settings={"data.graph": "$graph"}),
        dict(name="People", published=[100]),
    ]
    return config
"""


def sweep(table, workdir, *flags):
    main = (coins_jax if table.startswith("coins") else erec_jax).cli.main
    return main(["sweep", f"--config={table}", f"--workdir={workdir}", *flags])


def cells(folder):
    return list(csv.DictReader(io.StringIO((folder / "table.csv").read_text())))


def test_a_sweep_is_split_shares_survives_resumes_and_tabulates(tmp_path, capsys, monkeypatch):
    (config := tmp_path / "mine.py").write_text(OWN)
    folder, flags = tmp_path / "mine", [f"{config}:tiny", tmp_path, "--seeds=0,1"]
    # The last run is a real process. The others save its start-up time.
    statuses, as_process = [], command._train

    def in_this_process(planned, job, reuse):
        settings = [f"--config.{key}={value}" for key, value in job.overrides.items()]
        places = [f"--workdir={job.workdir}", f"--shared={planned.shared}"]
        statuses.append(
            erec_jax.cli.main(["train", f"--config={planned.config}", *places, *settings])
        )
        return not statuses[-1]

    monkeypatch.setattr(command, "_train", in_this_process)
    assert sweep(*flags, "--machines=2", "--index=1") == 1
    assert statuses == [0, 1, 0, 1]
    out, err = capsys.readouterr()
    assert "pretraining: taken from" in err
    assert "2 of 4 runs failed" in err.splitlines()[-1]
    assert "| BERT |  | 2 not finished | [75.4] |" in out
    assert "| Broken |  | 2 failed |" in out
    assert sweep(*flags, "--machines=2", "--index=0") == 0

    table = {row["model"]: row for row in cells(folder)}
    bert, causal = (
        [read(folder / name / f"seed{n}/results.json")["test"]["accuracy"] for n in (0, 1)]
        for name in ("bert", "causal-bert")
    )
    assert bert[0] != bert[1]
    mean, low, high, published = (
        float(table["BERT"][k]) for k in ("mean", "low", "high", "published")
    )
    assert [mean, (low + high) / 2, published] == pytest.approx([np.mean(bert)] * 2 + [75.4])
    # Wider than the seeds alone would make it if their spread were known.
    assert high - low > 2 * 1.96 * stats.sem(bert)
    assert float(table["'=Causal | BERT"]["difference"]) == pytest.approx(
        np.mean(causal) - np.mean(bert)
    )
    assert not table["Fewer questions"]["p"]
    assert "test sets differ" in table["Fewer questions"]["remark"]
    assert (table["Own graph"]["remark"], table["People"]["remark"]) == (
        "needs inputs.graph",
        "quoted only",
    )
    markdown = (folder / "table.md").read_text()
    assert r"| =Causal \| BERT |" in markdown
    assert (
        "Reseeded: fine_tuning. Run once and shared by all seeds: events, pretraining." in markdown
    )
    assert "data.split=official (7:3)" in markdown
    assert r"\caption{50\% \& more." in (folder / "table.tex").read_text()

    capsys.readouterr()
    assert sweep(*flags, "--table_only", "--config.dropout=0") == 0
    assert "| BERT |  | 2 made with other settings |" in capsys.readouterr().out
    monkeypatch.setattr(command, "_train", as_process)
    before = (folder / "bert/seed0/results.json").stat().st_mtime_ns
    assert sweep(*flags[:2], "--seeds=0", "--rows=1") == 0
    assert (folder / "bert/seed0/results.json").stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("table", "flag", "message"),
    [
        ("coins_table4", "--config.trainng.epochs=1", "did you mean training.epochs"),
        ("coins_table4", "--config.method=gpt2", "the table sets method"),
        ("coins_table4", "--seeds=0-4", "whole numbers"),
        ("coins_table4", "--rows=12", "rows 1 to 11"),
        ("coins_table4", "--index=1", "--index=1 is not allowed"),
        ("coins", "--seeds=0", "is no table"),
        ("erec_table3", "--seeds=0", "needs inputs.ceg"),
        ("erec_table3", "--config.inputs.cng=a", "takes inputs.ceg"),
    ],
)
def test_bad_flags_stop_a_sweep_before_any_run(table, flag, message, tmp_path, capsys):
    assert sweep(table, tmp_path, flag) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_the_manual_has_a_valid_command_for_each_table(tmp_path, capsys):
    page = (ROOT / "docs/reproducing.md").read_text().replace("\\\n", "")
    groups = dict(re.findall(r'^(\w+)="(.*?)"', page, re.M | re.S))
    commands = re.findall(r"^\w+-jax sweep --config=(\w+:paper)(.*)", page, re.M)
    assert sorted(spec.partition(":")[0] for spec, _ in commands) == TABLES
    for spec, rest in commands:
        flags = re.sub(r"\$(\w+)", lambda name: groups[name[1]], rest).split()
        assert sweep(spec, tmp_path, *flags, "--table_only") == 0
        assert "needs" not in capsys.readouterr().out.partition("\n- ")[0]


@pytest.mark.slow
@pytest.mark.parametrize("table", TABLES)
def test_every_table_runs_at_tiny_size(table, shared_folder):
    assert sweep(f"{table}:tiny", shared_folder / "tables", "--seeds=0") == 0
    for cell in cells(shared_folder / "tables" / table):
        assert cell["mean"] or not cell["published"] or cell["model"] == "Human", cell
        assert cell["remark"] in ("", "quoted only")


@pytest.mark.slow
def test_sigterm_stops_the_run_too_and_the_sweep_goes_on_later(tmp_path):
    flags = ["-m", "erec_jax", "sweep", "--config=erec_table1:tiny", "--seeds=0", "--rows=1,2"]
    with Process(*flags, f"--workdir={tmp_path}") as process:
        process.until((tmp_path / "erec_table1/bert/seed0/fine_tuning").exists)
        process.terminate()
        assert "Traceback" not in process.ends_with(143)
    assert not (tmp_path / "erec_table1/causalbert").exists()
    with Process(*flags, f"--workdir={tmp_path}") as process:
        assert "fine_tuning: continuing" in process.ends_with(0)


def test_rows_with_like_names_are_runs_of_their_own(tmp_path, monkeypatch, capsys):
    jobs, config = [], tmp_path / "mine.py"
    monkeypatch.setattr(command, "_train", lambda _, job, __: jobs.append(job) or True)
    config.write_text(OWN.replace("=Causal | BERT", "BERT+").replace("Fewer questions", "+++"))
    assert sweep(f"{config}:tiny", tmp_path, "--seeds=0", "--rows=1,2,3") == 0
    assert [job.overrides["method"] for job in jobs] == ["bert", "causal_bert", "bert"]
    assert {job.workdir.parent.parent.name for job in jobs} == {"mine"}
    config.write_text(OWN.replace("=Causal | BERT", "BERT"))
    assert sweep(f"{config}:tiny", tmp_path) == 1
    assert "2 rows are named BERT" in capsys.readouterr().err


def test_reference_rows_read_the_first_row_that_runs(tmp_path):
    flags = ["sweep", "--config=coins_table4:tiny", f"--workdir={tmp_path}", "--rows=3,6"]
    jobs = plan.make(coins_jax.cli._commands().parse(flags), "coins").jobs
    assert jobs["The gold"] == jobs["Copying the neighbours"] == jobs["GLUCOSE-GPT-2"]


@pytest.mark.parametrize("number", [3, 4, 5, 6])
def test_the_large_batch_leaves_a_rows_annotator_alone(number):
    own = read_config("coins_gain")["rows"][number - 1]["settings"]
    small, large = (read_config(spec, own) for spec in ("coins", "coins:large_batch"))
    assert {key.partition(".")[0] for key in small if small[key] != large[key]} == {"training"}


@pytest.mark.parametrize(("number", "spec"), [(5, "coins"), (6, "coins:smollm2")])
def test_the_default_recipes_rows_are_the_shipped_presets(number, spec):
    row = read_config("coins", read_config("coins_gain")["rows"][number - 1]["settings"])
    changed = {key for key, value in read_config(spec).items() if row[key] != value}
    assert changed == {"recipe", "annotator.dev_every"}
