"""Meshes larger than this machine: lowering, bytes, collectives and the self-check."""

import collections
import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from references import vocabulary
from runs import Process

from coins_jax.cli import main
from coins_jax.core.parallel import mesh
from coins_jax.core.parallel.mesh import MeshShape, make_mesh
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow import dry_run, selfcheck
from coins_jax.gpt2 import GPT2Config
from coins_jax.layouts import Limits
from coins_jax.packing import Pair
from coins_jax.recursion import Drafts, Stepper, recurse
from coins_jax.settings import StoryTraining
from coins_jax.training import Boosts, language_task

SMALL = GPT2Config(50264, dtype="bfloat16")
XL = dataclasses.replace(SMALL, layers=48, width=1600, heads=25, inner_width=6400, remat=True)
TOY = GPT2Config(500, layers=1, width=32, heads=4, inner_width=128, window=64)
SIZES = [SMALL, pytest.param(XL, marks=pytest.mark.slow)]
PAPER = StoryTraining(epochs=3, batch_size=4, learning_rate=1e-5, weight_decay=0, clip_norm=1)


def make_trainer(config, devices, names=("model",)):
    rng = np.random.default_rng(0)
    items = [{name: [[Pair(*rng.integers(200, size=(2, 20)))]] for name in names} for _ in range(8)]
    task = language_task(items, items, config, PAPER, Boosts(), seed=0)
    return Trainer(task, dict.fromkeys(names, config.shapes), Hardware(devices))


@pytest.mark.parametrize("config", SIZES)
def test_the_joint_step_lowers_for_256_tpus(config):
    with mesh.target("tpu"):
        trainer = make_trainer(config, make_mesh(MeshShape(-1, 16, 2), 256), ("rule", "sentence"))
        program = trainer.trace().lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 256" in program
    assert ("optimization_barrier" in program) == config.remat


@pytest.mark.parametrize("config", SIZES)
def test_the_recursion_lowers_for_256_tpus(config):
    pod = make_mesh(MeshShape(), 256)

    def complete(params, drafts):
        model = config.for_decoding(params)
        stepper = Stepper(vocabulary().marks, Limits(32, 128, 5, 0, 0))
        return recurse(model, model, drafts, stepper, context_length=160)

    def shaped(shape, dtype, sharding):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    params = jax.tree.map(lambda a: shaped(a.shape, a.dtype, mesh.replicated(pod)), config.shapes)
    shapes = [((8, 48), "int32"), ((8,), bool), ((2, 2, 128), "int32"), ((2, 2), bool)]
    drafts = Drafts(*(shaped((256 * 64, *s), dtype, mesh.row_sharding(pod)) for s, dtype in shapes))
    with mesh.target("tpu"):
        program = (
            jax.jit(complete).trace(params, drafts).lower(lowering_platforms=("tpu",)).as_text()
        )
    assert "mhlo.num_partitions = 256" in program
    # Each device runs its own loops over its own 64 stories.
    assert re.search(r"manual_computation.*tensor<64x8x48xi32>", program)
    assert not re.search("all_reduce|all_gather", program)


def measure(devices, *sizes):
    """For a process with enough devices: bytes on the first, collectives, and a step's loss."""
    config = dataclasses.replace(TOY, remat=sizes[0] > 1)
    found = jax.devices()[:devices]
    trainer = make_trainer(config, jax.sharding.Mesh(np.reshape(found, (-1, *sizes)), mesh.AXES))
    state = trainer.start(selfcheck.large_random_params(trainer.shapes.params))
    held = [sum(a.addressable_shards[0].data.nbytes for a in jax.tree.leaves(p)) for p in state[1:]]
    planned = trainer.state_bytes
    assert held == [planned["parameters"], planned["optimiser"]]
    text = trainer.trace().lower().compile().as_text()
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    collectives = collections.defaultdict(list)
    for result, kind in re.findall(rf"= (.*?) ({kinds})\(", text):
        collectives[kind] += re.findall(r"f32\[([\d,]*)\]", result)
    loss = float(trainer.advance(state, 0)[1]["model"])
    return {"bytes": held, "collectives": collectives, "loss": loss}


@pytest.fixture(scope="module")
def measured():
    cases = {"data": (8, 1, 1), "fsdp": (8, 8, 1), "tensor": (4, 1, 4), "sixteen": (16, 4, 2)}
    program = (
        "import json, sys; sys.path[:0] = 'tests', 'tests/integration'; "
        "from test_scaling import measure; "
        f"print(json.dumps({{name: measure(*case) for name, case in {cases}.items()}}))"
    )
    with Process("-c", program, env={"JAX_NUM_CPU_DEVICES": "16"}) as process:
        return json.loads(process.ends_with(0).splitlines()[-1])


def test_fsdp_on_eight_devices_holds_an_eighth_of_the_state(measured):
    ratios = np.divide(measured["data"]["bytes"], measured["fsdp"]["bytes"])
    assert ratios == pytest.approx([8, 8], rel=0.01)


def test_each_axis_brings_its_own_collectives(measured):
    data, fsdp, tensor = (measured[name]["collectives"] for name in ("data", "fsdp", "tensor"))
    matrices = {"32,96", "32,32", "32,128", "128,32"}
    # Gradients are summed, and nothing else moves.
    assert list(data) == ["all-reduce"]
    # Weights are gathered, not activations.
    assert matrices <= set(fsdp["all-gather"])
    # Activations are summed, and no matrix is ever whole.
    assert tensor["all-reduce"]
    assert matrices.isdisjoint(shape for shapes in tensor.values() for shape in shapes)


def test_the_papers_batch_of_four_gives_one_loss_on_up_to_sixteen_devices(measured):
    losses = [case["loss"] for case in measured.values()]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-5)


def test_rematerialisation_lowers_the_planned_activations():
    plain, again = (
        dry_run.training_load(
            make_trainer(dataclasses.replace(TOY, layers=8, remat=remat), make_mesh(MeshShape(), 1))
        ).memory
        for remat in (False, True)
    )
    assert again["activations"] < plain["activations"] / 3


@pytest.mark.slow
def test_the_self_check_passes_here_and_fails_on_a_wrong_sum(tmp_path, capsys, monkeypatch):
    assert main(["selfcheck", f"--workdir={tmp_path}"]) == 0
    verdicts = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert verdicts == ["skipped"] * 2 + ["passed"] * 7
    constrain = jax.lax.with_sharding_constraint
    monkeypatch.setattr(
        jax.lax,
        "with_sharding_constraint",
        lambda x, to: constrain(x * 1.01 if isinstance(x, jax.Array) else x, to),
    )
    assert main(["selfcheck", f"--workdir={tmp_path}"]) == 1
    assert capsys.readouterr().out.count("FAILED   sharding") == 3


def test_the_planned_padding_is_that_of_the_arrays_sent():
    trainer = make_trainer(TOY, make_mesh(MeshShape(), 8))
    sent = [trainer.microbatches(step)["model"] for step in range(trainer.task.steps)]
    is_padding = np.concatenate([rows.example[:used] == 0 for rows, used in sent])
    assert dry_run.training_load(trainer).padding == pytest.approx(is_padding.mean())
