"""`--dry_run`: what it foretells, and what it refuses."""

import json
import re

import pytest
from runs import contents, tiny


@pytest.fixture
def plan(command, tmp_path):
    def run(config, *flags, status=0):
        flags = f"--config={config}", f"--workdir={tmp_path}/run", "--dry_run", *flags
        return command(config.partition(":")[0], "train", *flags, status=status)

    return run


def sections(printed):
    blocks = (block.splitlines() for block in printed.split("\n\n")[1:-1])
    return {name: dict(re.split("  +", row.strip()) for row in rows) for name, *rows in blocks}


@pytest.mark.parametrize(
    ("system", "trained", "decoded"),
    [
        ("coins", ["annotator", "joint"], ["silver", "generation", "metrics"]),
        ("erec", ["pretraining", "fine_tuning"], ["evaluation"]),
    ],
)
def test_every_stage_is_planned_and_nothing_is_written(
    plan, system, trained, decoded, tiny_run, tmp_path
):
    printed = plan(f"{system}:tiny", "--accelerator=v5e-256", "--config.mesh.fsdp=8")
    assert printed.startswith("256 accelerator(s) (v5e-256) as data=32, fsdp=8, tensor=1, in bf")
    done, found = (
        json.loads((tiny_run(system).workdir / "results.json").read_text()),
        sections(printed),
    )
    assert list(found) == list(done["stages"])
    for stage in trained:
        assert found[stage]["steps"].startswith(f"{done['stages'][stage]['steps']} ")
    for facts in map(found.get, trained + decoded):
        # So few items leave many of 256 chips nothing to do.
        assert int(facts["padding"].removesuffix("%")) > 30
        assert facts["time"].endswith("(estimate)")
        assert " MB" in facts["per device"]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.rows_per_device=100000", "stage annotator needs .* lower --config.rows_per"),
        ("--config.mesh.fsdp=3", "mesh"),
        ("--devices=24", "has 16 chips"),
        ("--redo=nothing", "no such stage"),
    ],
)
def test_what_cannot_run_is_refused(plan, flag, message):
    assert re.search(message, plan("coins:tiny", "--accelerator=v5e-16", flag, status=1))


def test_a_workdir_is_treated_as_the_run_would_treat_it(command, copy_of):
    workdir = copy_of("coins")
    before, flags = contents(workdir), tiny("coins", workdir)
    printed = command(*flags, "--dry_run", "--redo=generation")
    assert "Finished already: annotator, silver, joint\n" in printed
    assert list(sections(printed)) == ["generation", "metrics"]
    for other in ([*flags, "--config.seed=1"], tiny("coins", workdir / "results.json/run")):
        command(*other, "--dry_run", status=1)
    refusal = command(*flags, "--config.seed=1", status=1)
    assert command(*flags, "--config.seed=1", "--dry_run", status=1) == refusal
    assert "for --dry_run only" in command(*flags, "--accelerator=h100", status=1)
    assert contents(workdir) == before


def test_a_sweep_plans_each_row_once(command, tmp_path):
    flags = "--config=erec_table1:tiny", f"--workdir={tmp_path}/runs", "--seeds=0,1", "--dry_run"
    printed = command("erec", "sweep", *flags, "--accelerator=h100")
    rows = re.findall(r"^== .*/seed(\d)$", printed, re.M)
    assert set(rows) == {"0"}
    assert re.fullmatch(
        rf"{2 * len(rows)} run\(s\): \d+ min \(estimate\).*", printed.splitlines()[-1]
    )
    assert not (tmp_path / "runs").exists()
    too_many = "--accelerator=l4", "--config.rows_per_device=1000000"
    assert "seed0: stage" in command("erec", "sweep", *flags, *too_many, status=1)


@pytest.mark.parametrize("accelerator", ["h100", "v5e-16"])
def test_the_large_batch_fills_the_hardware(plan, real_data, accelerator, tmp_path):
    stories = (real_data / "rocstories_full/train.csv").read_text().splitlines(keepends=True)
    (tmp_path / "train.csv").write_text("".join(stories[:2049]))
    data = {
        "train": tmp_path / "train.csv",
        "dev": real_data / "rocstories_full/dev.csv",
        "test": real_data / "nsc/test_MASK_baseline.txt",
        "glucose": real_data / "glucose/gpt2_dev",
    }
    flags = [f"--config.data.{key}={path}" for key, path in data.items()]
    found = sections(plan("coins:paper,large_batch", f"--accelerator={accelerator}", *flags))
    assert max(int(facts["padding"].removesuffix("%")) for facts in found.values()) < 25
