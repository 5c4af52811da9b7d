import dataclasses

import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from references import from_torch, torch_gpt2, vocabulary

from coins_jax import pretrained
from coins_jax.core.checkpoints import Checkpoints
from coins_jax.core.errors import UserError
from coins_jax.core.mesh import AXES, MeshShape, make_mesh
from coins_jax.core.optimizers import Training
from coins_jax.core.trainer import Hardware, Trainer
from coins_jax.packing import Pair
from coins_jax.training import language_task

TRAINING = Training(epochs=2, batch_size=5, learning_rate=1e-3, weight_decay=0, clip_norm=1)
CONFIG, PARAMS = from_torch(torch_gpt2())
ONE_DEVICE = Hardware(Mesh(np.array(jax.devices()[:1]).reshape(1, 1), AXES))
RNG = np.random.default_rng(0)
ITEMS = [
    {"model": [[Pair(RNG.integers(200, size=RNG.integers(20, 200)), RNG.integers(200, size=n))]]}
    for n in RNG.integers(1, 60, size=13)
]


def make_task(config=CONFIG, training=TRAINING, boost=1, seed=0):
    marks = vocabulary().marks
    return language_task(
        ITEMS, ITEMS[:3], config, marks, training, added_token_boost=boost, seed=seed
    )


def make_trainer(task, hardware=ONE_DEVICE):
    return Trainer(task, {"model": PARAMS}, hardware)


def first_steps(trainer, count=3):
    state, losses = trainer.start({"model": PARAMS}), []
    for step in range(count):
        state, loss = trainer.advance(state, step)
        losses.append(float(loss["model"]))
    return state, losses


@pytest.fixture(scope="module")
def baseline():
    return first_steps(make_trainer(make_task()))


@pytest.mark.parametrize("shape", [MeshShape(4, 1), MeshShape(2, 2), MeshShape(1, 4)])
def test_one_and_four_devices_give_the_same_loss(baseline, shape):
    state, losses = first_steps(make_trainer(make_task(), Hardware(make_mesh(shape))))
    assert losses == pytest.approx(baseline[1], abs=1e-5)
    arrays = [leaf for leaf in jax.tree.leaves(state) if leaf.ndim]
    assert all(a.addressable_shards[0].data.size * shape.fsdp == a.size for a in arrays)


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
    trained = pretrained.convert({n: t.numpy() for n, t in reference.state_dict().items()}, CONFIG)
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
    return Checkpoints(folder).restore(trainer.shapes, trainer.shardings)


def test_an_interrupted_run_ends_bitwise_equal(tmp_path):
    task, always = make_task(), dataclasses.replace(ONE_DEVICE, checkpoint_minutes=0)
    trainer = make_trainer(task)
    want = trainer.train(lambda: {"model": PARAMS}, tmp_path / "whole")

    def failing(step):
        if step == 4:
            raise KeyboardInterrupt
        return task.batch(step)

    interrupted = make_trainer(task, always)
    interrupted.task = dataclasses.replace(task, batch=failing)
    with pytest.raises(KeyboardInterrupt):
        interrupted.train(lambda: {"model": PARAMS}, tmp_path / "parts")
    assert Checkpoints(tmp_path / "parts/latest").step == 4
    assert trainer.train(pytest.fail, tmp_path / "parts") == want
    states = [restored(tmp_path / name / "latest", trainer) for name in ("whole", "parts")]
    jax.tree.map(np.testing.assert_array_equal, *states)
    assert list((tmp_path / "parts/logs").glob("events.*"))


def test_the_best_checkpoint_goes_by_dev_loss(tmp_path):
    scripted, seen = iter([3.0, 1.0, 2.0]), []

    def dev_losses(params, hardware):
        seen.append(jax.tree.map(np.array, params))
        return {"model": next(scripted)}

    trainer = make_trainer(dataclasses.replace(make_task(), dev=dev_losses, dev_every=2))
    summary = trainer.train(lambda: {"model": PARAMS}, tmp_path)
    assert summary == {"steps": 6, "best_step": 4, "dev_loss": 1.0}
    best = Checkpoints(tmp_path / "best").restore(trainer.shapes.params, trainer.shardings.params)
    jax.tree.map(np.testing.assert_array_equal, best, seen[1])


def test_a_non_finite_loss_stops_before_any_checkpoint(tmp_path):
    broken = jax.tree.map(lambda array: array * np.nan, PARAMS)
    with pytest.raises(UserError, match="loss is nan at step 1"):
        make_trainer(make_task()).train(lambda: {"model": broken}, tmp_path)
    assert Checkpoints(tmp_path / "latest").step is None


def test_an_impossible_mesh_is_told_what_would_fit():
    with pytest.raises(UserError, match=r"4 device.*\(4, 1\), \(2, 2\), \(1, 4\)"):
        make_mesh(MeshShape(-1, 3))
