import dataclasses
import resource
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from references import from_torch, torch_gpt2, vocabulary
from runs import flip_a_byte, largest_file, listing

from coins_jax.core.errors import UserError
from coins_jax.core.parallel.mesh import MeshShape, make_mesh, mesh_of
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training.checkpoints import Checkpoint
from coins_jax.core.training.trainer import Trainer
from coins_jax.core.workflow.stages import numbered
from coins_jax.packing import Pair
from coins_jax.settings import StoryTraining
from coins_jax.training import Boosts, language_task

TRAINING = StoryTraining(epochs=2, batch_size=5, learning_rate=1e-3, weight_decay=0, clip_norm=1)
CONFIG, PARAMS = from_torch(torch_gpt2())
ONE_DEVICE = Hardware(mesh_of(jax.devices()[:1]))
RNG = np.random.default_rng(0)
ITEMS = [
    {"model": [[Pair(RNG.integers(200, size=RNG.integers(20, 200)), RNG.integers(200, size=n))]]}
    for n in RNG.integers(1, 60, size=13)
]


def make_task(config=CONFIG, training=TRAINING, boost=1, seed=0):
    return language_task(ITEMS, ITEMS[:3], config, training, Boosts(boost), seed=seed)


def make_trainer(task, hardware=ONE_DEVICE):
    return Trainer(task, {"model": CONFIG.shapes}, hardware)


def first_steps(trainer, count=3):
    state, losses = trainer.start({"model": PARAMS}), []
    for step in range(count):
        state, loss = trainer.advance(state, step)
        losses.append(float(loss["model"]))
    return state, losses


@pytest.fixture(scope="module")
def baseline():
    return first_steps(make_trainer(make_task()))


@pytest.mark.parametrize(
    ("shape", "remat"),
    [(MeshShape(4, 1), False), (MeshShape(1, 2, 2), True), (MeshShape(1, 4), False)],
)
def test_one_and_four_devices_give_the_same_loss(baseline, shape, remat):
    task = make_task(dataclasses.replace(CONFIG, remat=remat))
    state, losses = first_steps(make_trainer(task, Hardware(make_mesh(shape))))
    assert losses == pytest.approx(baseline[1], abs=1e-5)
    arrays = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
    parts = {array.size // array.addressable_shards[0].data.size for array in arrays}
    assert parts == {shape.fsdp, shape.fsdp * shape.tensor}


def test_accumulation_does_not_change_the_loss(baseline):
    task = make_task()
    assert len(task.batch(0)["model"].tokens) > 1
    at_once = dataclasses.replace(ONE_DEVICE, rows_per_device=5)
    assert first_steps(make_trainer(task, at_once))[1] == pytest.approx(baseline[1], abs=1e-5)


def test_training_matches_pytorch():
    reference = torch_gpt2()
    optimizer = torch.optim.Adam(reference.parameters(), lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 3)
    pairs, want = [item["model"][0][0] for item in ITEMS], []
    for _ in range(3):
        loss = 0
        for prompt, target in pairs:
            logits = reference(torch.tensor([[*prompt, *target]])).logits[0, len(prompt) - 1 : -1]
            loss += torch.nn.functional.cross_entropy(logits, torch.tensor(target), reduction="sum")
        loss /= sum(len(target) for _, target in pairs)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1)
        optimizer.step()
        schedule.step()
        want.append(loss.item())

    whole = dataclasses.replace(TRAINING, epochs=3, batch_size=len(ITEMS))
    state, losses = first_steps(
        make_trainer(make_task(dataclasses.replace(CONFIG, dropout=0), whole))
    )
    assert losses == pytest.approx(want, abs=1e-4)
    trained = CONFIG.from_tensors({n: t.numpy() for n, t in reference.state_dict().items()})
    np.testing.assert_allclose(
        state.params["model"]["blocks"][0]["mlp_in"]["kernel"],
        trained["blocks"][0]["mlp_in"]["kernel"],
        atol=2e-5,
    )


def test_dropout_follows_the_seed_and_the_state_is_donated(baseline):
    trainer = make_trainer(dataclasses.replace(make_task(), seed=1))
    state = trainer.start({"model": PARAMS})
    _, loss = trainer.advance(state, 0)
    assert float(loss["model"]) != pytest.approx(baseline[1][0], abs=1e-4)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


def test_the_boost_speeds_up_added_tokens_only():
    plain, boosted = (
        first_steps(make_trainer(make_task(boost=boost)), 1)[0].params["model"]["token_table"]
        - PARAMS["token_table"]
        for boost in (1, 10)
    )
    factor = np.where(np.isin(np.arange(len(plain)), vocabulary().marks.added), 10, 1)
    np.testing.assert_allclose(boosted, plain * factor[:, None], atol=1e-6)


def test_an_epoch_takes_each_item_once_in_an_order_of_its_own():
    def labels(task, steps):
        batches = [task.batch(step)["model"] for step in steps]
        return np.concatenate([rows.labels[rows.weights > 0] for rows in batches]).tolist()

    every = sorted(token for item in ITEMS for token in item["model"][0][0].target)
    first, second = labels(make_task(), range(3)), labels(make_task(), range(3, 6))
    assert sorted(first) == sorted(second) == every
    assert second != first != labels(make_task(seed=1), range(3))


def restored(folder, trainer):
    *_, last = numbered(folder / "best").values()
    return Checkpoint(last).restore(trainer.shapes.params, trainer.shardings.params)


def scripted(*values):
    """A task with these dev losses after steps 2, 4 and 6, and the parameters that each saw."""
    seen = {}

    def dev(params, hardware):
        key = np.asarray(params["model"]["final_norm"]["bias"]).tobytes()
        seen.setdefault(key, jax.tree.map(np.array, params))
        return {"model": values[list(seen).index(key)]}

    return dataclasses.replace(make_task(), dev=dev, dev_every=2), seen


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A trainer, its whole run's folder, and that of a run that ended after step 4 of 6."""
    task, seen = scripted(3.0, 1.0, 2.0)
    trainer = make_trainer(task, dataclasses.replace(ONE_DEVICE, checkpoint_minutes=0))
    whole, part = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("part")
    summary = trainer.train(lambda: {"model": PARAMS}, whole)
    assert summary == {"steps": 6, "best_step": 4, "dev_loss": 1.0}
    jax.tree.map(np.testing.assert_array_equal, restored(whole, trainer), list(seen.values())[1])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(IndexError):
        microbatches = [trainer.microbatches(step) for step in range(4)]
        patch.setattr(trainer, "microbatches", microbatches.__getitem__)
        trainer.train(lambda: {"model": PARAMS}, part)
    assert (list(numbered(part / "latest")), list(numbered(part / "best"))) == ([3, 4], [2, 4])
    return trainer, whole, part


@pytest.mark.parametrize(
    ("damaged", "step"), [([], 4), (["latest/4"], 3), (["best/4"], 3), (["latest/4", "best/2"], 0)]
)
def test_a_run_goes_on_from_its_last_intact_checkpoint(interrupted, tmp_path, damaged, step):
    trainer, whole, part = interrupted
    folder = shutil.copytree(part, tmp_path / "copy")
    for name in damaged:
        flip_a_byte(largest_file(folder / name))
    with mock.patch.object(trainer, "advance", wraps=trainer.advance) as advance:
        assert trainer.train(lambda: {"model": PARAMS}, folder)["best_step"] == 4
    assert advance.call_count == 6 - step
    jax.tree.map(np.testing.assert_array_equal, restored(folder, trainer), restored(whole, trainer))
    assert list((folder / "logs").glob("events.*"))


def test_a_flipped_byte_or_a_lost_file_anywhere_in_a_checkpoint_is_found(interrupted, tmp_path):
    checkpoint = Checkpoint(shutil.copytree(interrupted[2] / "latest/4", tmp_path / "copy"))
    for path in listing(checkpoint.folder):
        assert checkpoint.notes()["best_step"] == 4
        content = path.read_bytes()
        flip_a_byte(path)
        assert checkpoint.notes() is None
        path.unlink()
        assert checkpoint.notes() is None
        path.write_bytes(content)


def test_a_failed_write_leaves_the_last_checkpoint_intact(interrupted, tmp_path):
    trainer, _, part = interrupted
    folder = shutil.copytree(part, tmp_path / "copy")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Past this size a write fails as it does on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"latest/5 could not be written \(File too large\)"):
            trainer.train(pytest.fail, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Checkpoint(folder / "latest/4").notes()
    assert trainer.train(pytest.fail, folder)["best_step"] == 4


def test_a_non_finite_loss_stops_before_any_checkpoint(interrupted, tmp_path):
    broken = jax.tree.map(lambda array: array * np.nan, PARAMS)
    with pytest.raises(UserError, match="loss is nan at step 1"):
        interrupted[0].train(lambda: {"model": broken}, tmp_path)
    assert not numbered(tmp_path / "latest")


def test_a_non_finite_update_after_a_finite_loss_is_never_saved(interrupted, tmp_path):
    # No example is long enough for the loss to read this row.
    table = PARAMS["position_table"].copy()
    table[-1] = np.inf
    with pytest.raises(UserError, match="update is not finite at step 1"):
        interrupted[0].train(lambda: {"model": PARAMS | {"position_table": table}}, tmp_path)
    assert not numbered(tmp_path / "latest")


def test_an_impossible_mesh_is_told_what_would_fit():
    with pytest.raises(UserError, match=r"4 device.*such as \(1, 4, 1\), \(2, 2, 1\)"):
        make_mesh(MeshShape(-1, 3))


def test_a_steps_work_is_its_real_tokens(interrupted):
    trainer = interrupted[0]
    pairs = [item["model"][0][0] for item in ITEMS]
    tokens, flops = np.sum([trainer.work(step) for step in range(3)], axis=0)
    assert tokens == sum(len(prompt) + len(target) - 1 for prompt, target in pairs)
    targets = sum(len(target) for _, target in pairs)
    assert flops == 6 * (tokens * 2 * 12 * 32**2 + targets * CONFIG.table_rows * 32)
