"""`--redo` and `init_from`: what is deleted, what is checked first, and what may be gone."""

import shutil

import pytest
from runs import STAGES, contents, flip_a_byte, largest_file, read, tiny

import coins_jax
import coins_jax.methods
import erec_jax
import erec_jax.methods
from coins_jax.data.splits import SAMPLE
from erec_jax.data.splits import SAMPLE as CHOICES

METHODS = [("coins", name) for name in coins_jax.methods.METHODS]
METHODS += [("erec", name) for name in erec_jax.methods.METHODS]


def redo(command, system, workdir, stage, *flags):
    """The earlier stages and the user's files stay as they are, and the results come back."""
    results = read(workdir / "results.json")
    names, predictions = [*results["stages"]], (workdir / "predictions.jsonl").read_text()
    mine = [workdir / name for name in (".thesis.docx.part", f"{stage}/notes.txt", "tree.png")]
    for file in mine:
        file.write_text("mine")
    earlier = [contents(workdir / name) for name in names[: names.index(stage)]]
    command(*tiny(system, workdir, f"--redo={stage}", *flags))
    assert [contents(workdir / name) for name in names[: names.index(stage)]] == earlier
    assert [file.read_text() for file in mine] == ["mine"] * 3
    assert (workdir / "predictions.jsonl").read_text() == predictions
    assert read(workdir / "results.json")["test"] == results["test"]


@pytest.mark.parametrize("system", STAGES)
def test_the_last_stage_can_be_redone(command, copy_of, system):
    redo(command, system, copy_of(system), STAGES[system][-1])


@pytest.mark.slow
@pytest.mark.parametrize(("system", "method"), METHODS)
def test_every_stage_of_every_method_can_be_redone(command, tmp_path, system, method):
    command(*tiny(system, tmp_path, flag := f"--config.method={method}"))
    for stage in reversed(read(tmp_path / "results.json")["stages"]):
        redo(command, system, tmp_path, stage, flag)


def drop_a_line(path):
    path.write_text(path.read_text().split("\n", 1)[1])


@pytest.mark.parametrize(
    ("system", "damage", "path", "stage"),
    [
        ("coins", drop_a_line, "silver/rules.jsonl", "joint"),
        ("coins", drop_a_line, "predictions.jsonl", "metrics"),
        ("coins", lambda path: flip_a_byte(largest_file(path)), "annotator/best", "silver"),
        ("erec", flip_a_byte, "embeddings/vectors.npz", "pretraining"),
        ("erec", shutil.rmtree, "pretraining/best", "fine_tuning"),
    ],
)
def test_inputs_are_checked_before_anything_is_deleted(
    command, copy_of, system, damage, path, stage
):
    damage((workdir := copy_of(system)) / path)
    before = contents(workdir)
    assert "--redo=" in command(*tiny(system, workdir, f"--redo={stage}"), status=1)
    assert contents(workdir) == before


@pytest.mark.parametrize(("system", "package"), [("coins", coins_jax), ("erec", erec_jax)])
def test_a_checkpoint_without_its_checksums_is_refused(copy_of, system, package):
    for checksums in (workdir := copy_of(system)).glob("*/best/*/checksums.json"):
        checksums.unlink()
    with pytest.raises(package.UserError, match="is damaged"):
        package.load(workdir)


@pytest.mark.parametrize(
    ("system", "trains", "flags"),
    [
        ("coins", "training", ["--config.method=gpt2", f"--config.data.train={SAMPLE}/dev.csv"]),
        ("erec", "fine_tuning", [f"--config.data.train={CHOICES}/copa_train.csv"]),
    ],
)
def test_a_run_outlives_its_init_from_and_its_card_names_that_data(
    command, copy_of, tmp_path, system, trains, flags
):
    """COINS's case is a table's GPT-2 row that starts from a COINS run."""
    earlier, workdir = copy_of(system), tmp_path / "later"
    flags = [*flags, f"--config.init_from={earlier}"]
    if system == "erec":
        flags += [f"--config.data.{name}={CHOICES}/copa_{name}.csv" for name in ("dev", "test")]
    command(*tiny(system, workdir, *flags))
    shutil.rmtree(earlier)
    redo(command, system, workdir, STAGES[system][-1], *flags)
    before = contents(workdir)
    assert "holds no run" in command(*tiny(system, workdir, f"--redo={trains}", *flags), status=1)
    assert contents(workdir) == before

    command(system, "export", f"--model={workdir}", "--format=orbax", f"--output={tmp_path}/out")
    earlier_training = (tmp_path / "out/README.md").read_text().partition("## Earlier training")[2]
    assert "the bundled, model-written sample" in earlier_training
