"""The manual against the product."""

import importlib
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import coins_jax.cli
import erec_jax.cli
from coins_jax.core.config_files import read_config
from coins_jax.core.sweeps import command

ROOT = Path(__file__).parents[2]
MAINS = {"coins-jax": coins_jax.cli.main, "erec-jax": erec_jax.cli.main}


def expanded(script):
    """The shell runs the script, and stand-ins print each command's arguments."""
    stand_ins = "".join(f'{name}() {{ printf "%q " {name} "$@"; echo; }}\n' for name in MAINS)
    stand_ins += "python() { :; }\n"
    printed = subprocess.check_output(["bash", "-c", stand_ins + script], text=True)
    return list(map(shlex.split, printed.splitlines()))


@pytest.mark.slow
def test_the_published_commands_accept_their_data(real_data, tmp_path, monkeypatch, capsys):
    """Each method's run is planned at tiny size: its settings are checked and its files read."""
    monkeypatch.chdir(tmp_path)
    script = "".join(b for b in blocks("docs/results.md", "sh") if "-jax " in b)
    runs = []
    monkeypatch.setattr(
        command, "_train", lambda plan, job, _: runs.append((plan.system, job)) or True
    )
    for system, *flags in expanded(script):
        small = {"sweep": ["--seeds=0"], "train": [f"--config={system[:-4]}:tiny", "--dry_run"]}
        replaced = {"sweep": "--seeds=", "train": "--config="}.get(flags[0], ())
        flags = [flag for flag in flags if not flag.startswith(replaced)]
        # A dry run leaves no model.
        if flags[0] != "evaluate" and not any("init_from" in flag for flag in flags):
            assert MAINS[system]([*flags, *small.get(flags[0], [])]) == 0, capsys.readouterr().err
    by_method = {job.overrides["method"]: (system, job) for system, job in runs}
    assert len(by_method) == 13
    for system, job in by_method.values():
        build = importlib.import_module(f"{system}_jax.pipeline.assembly").build
        pipeline = build(read_config(f"{system}:tiny", job.overrides), job.workdir)
        assert pipeline.data["splits"]["test"]["size"] >= 100


@pytest.mark.parametrize(("system", "folder"), [("coins", "docs"), ("erec", "docs/erec")])
def test_every_setting_is_described(system, folder):
    page = (ROOT / folder / "configuration.md").read_text()
    section = (
        r"^(annotator|training|knowledge(?=.[^m])|embedding|pretraining|intermediate|copa|sct)\."
    )
    keys = {re.sub(section, "", key) for key in read_config(system)}
    assert not [key for key in keys if f"`{key}`" not in page]


@pytest.fixture
def after_the_readme(tiny_run, tmp_path, monkeypatch):
    """A folder with the two default runs, in which the default configs are the tiny ones."""
    for system in ("coins", "erec"):
        shutil.copytree(tiny_run(system).workdir, tmp_path / "runs" / system)
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_the_python_examples_run(after_the_readme):
    code = "".join(blocks("docs/api.md", "python") + blocks("README.md", "python"))
    tiny = 'get_config("tiny"); config.dtype = "float32"'
    exec(code.replace('"starter"', '"runs/coins"').replace("get_config()", tiny), names := {})
    assert len(names["answer"]["scores"]) == 3 and names["sampled"]["alternatives"]


def test_the_examples_on_own_data_run(after_the_readme, capsys):
    script = "".join(blocks("docs/own_data.md", "sh"))
    commands = expanded(re.sub(r"--config=\w+", r"\g<0>:tiny --config.dtype=float32", script))
    assert len(commands) == 10
    for system, *flags in commands:
        assert MAINS[system](flags) == 0, capsys.readouterr().err
    assert '"effect": ["Bo skips breakfast"]' in capsys.readouterr().out
    assert Path("runs/mine/report.html").exists() and Path("causes.html").exists()


def test_the_notebook_runs(after_the_readme):
    cells = json.loads((ROOT / "examples/own_stories.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    tiny = 'get_config("tiny"); config.dtype = "float32"'
    exec(code.replace('"starter"', '"runs/coins"').replace("get_config()", tiny), names := {})
    assert names["results"]["data"]["splits"]["train"]["size"] == 4
    assert "test/bleu1" in names["history"][-1]


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), (page, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
                names = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in names, (page, target, anchor)
