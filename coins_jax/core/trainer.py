"""The one trainer. A task gives it parameters, a loss and batches addressed by step.

A task trains one or more named models side by side. Each has its own rows in a batch, its own
gradient clipping and its own optimiser state.
"""

import dataclasses
import logging
import math
import operator
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, Key, PyTree
from tensorboardX import SummaryWriter

from coins_jax.core.checkpoints import Checkpoints
from coins_jax.core.errors import UserError
from coins_jax.core.mesh import replicated, row_sharding, state_shardings
from coins_jax.core.progress import progress
from coins_jax.core.stages import require_finished

logger = logging.getLogger(__name__)

# (one model's parameters, rows, a dropout key for each row, *constants) -> each row's loss.
# Rows carry weights that already hold the whole batch's denominator, so passes simply add up, and
# a row of zeros must add nothing.
Loss = Callable[..., Float[Array, " rows"]]


@dataclasses.dataclass(frozen=True)
class Task:
    loss: Loss
    optimizer: optax.GradientTransformation
    steps: int
    # For each model: NumPy arrays with a leading axis of at most `max_rows` rows.
    batch: Callable[[int], Mapping[str, PyTree]]
    max_rows: int
    steps_per_epoch: int
    # Each model's `measure` on dev data. The parameters with the lowest sum are the best.
    dev: Callable[[dict[str, PyTree], "Hardware"], Mapping[str, float]]
    dev_every: int
    seed: int
    measure: str = "loss"
    # Arrays that the loss reads and that are not trained.
    constants: tuple[PyTree, ...] = ()
    # Rows that keep a CPU busy. The fewer, the less of a step's last pass is padding.
    cpu_rows: int = 1


@dataclasses.dataclass(frozen=True)
class Hardware:
    """How a run uses its machine. None of it changes the result."""

    mesh: Mesh
    # Rows that a device takes in one pass; more are accumulated. 0 chooses.
    rows_per_device: int = 0
    checkpoint_minutes: float = 10


class State(NamedTuple):
    step: Int[Array, ""]
    params: dict[str, PyTree]
    optimizer: dict[str, PyTree]


class Passes(NamedTuple):
    """One model's share of a batch, as arrays [passes, rows, ...] of which `used` hold data."""

    rows: PyTree
    used: Int[Array | np.ndarray, ""]


def _row_count(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def _into_passes(rows: PyTree, per_pass: int, max_rows: int) -> Passes:
    passes = math.ceil(max_rows / per_pass)

    def fold(array: np.ndarray) -> np.ndarray:
        padding = [(0, passes * per_pass - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding).reshape(passes, per_pass, *array.shape[1:])

    return Passes(jax.tree.map(fold, rows), np.array(math.ceil(_row_count(rows) / per_pass)))


def _rows_per_pass(hardware: Hardware, usual_rows: int, cpu_rows: int) -> int:
    devices = hardware.mesh.size
    fitting = min(
        cpu_rows if jax.default_backend() == "cpu" else 16, math.ceil(usual_rows / devices)
    )
    return devices * (hardware.rows_per_device or max(1, fitting))


def _accumulate(
    loss: Loss, params: PyTree, passes: Passes, key: Key[Array, ""], constants: tuple[PyTree, ...]
) -> tuple[Float[Array, ""], PyTree]:
    per_pass = jax.tree.leaves(passes.rows)[0].shape[1]

    def add_pass(index: Array, total: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        rows = jax.tree.map(lambda array: array[index], passes.rows)
        numbers = index * per_pass + jnp.arange(per_pass)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
        addition = jax.value_and_grad(lambda params: loss(params, rows, keys, *constants).sum())(
            params
        )
        return jax.tree.map(jnp.add, total, addition)

    nothing = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
    return jax.lax.fori_loop(0, passes.used, add_pass, nothing)


class Trainer:
    def __init__(self, task: Task, shapes: dict[str, PyTree], hardware: Hardware):
        self.task, self.hardware = task, hardware
        self.shapes = jax.eval_shape(self._initial_state, shapes)
        self.shardings = state_shardings(self.shapes, hardware.mesh)
        sample = [task.batch(step) for step in range(min(task.steps, 16))]
        self.per_pass = {
            name: _rows_per_pass(
                hardware, max(_row_count(batch[name]) for batch in sample), task.cpu_rows
            )
            for name in shapes
        }
        self.step = jax.jit(self._step, donate_argnums=0, out_shardings=(self.shardings, None))
        self.constants = jax.device_put(task.constants, replicated(hardware.mesh))

    def _initial_state(self, params: dict[str, PyTree]) -> State:
        optimizer = {name: self.task.optimizer.init(model) for name, model in params.items()}
        return State(jnp.int32(0), params, optimizer)

    def _step(
        self,
        state: State,
        batch: dict[str, Passes],
        seed: Int[Array, ""],
        constants: tuple[PyTree, ...],
    ) -> tuple[State, dict[str, Float[Array, ""]]]:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step), len(batch))
        params, optimizer, losses = {}, {}, {}
        for (name, passes), key in zip(batch.items(), keys, strict=True):
            model = state.params[name]
            losses[name], gradients = _accumulate(self.task.loss, model, passes, key, constants)
            updates, optimizer[name] = self.task.optimizer.update(
                gradients, state.optimizer[name], model
            )
            params[name] = optax.apply_updates(model, updates)
        return State(state.step + 1, params, optimizer), losses

    def start(self, params: dict[str, PyTree]) -> State:
        """The state before the first step; no device ever holds more than its shards of it."""
        params = jax.device_put(params, self.shardings.params, may_alias=False)
        return jax.jit(self._initial_state, donate_argnums=0, out_shardings=self.shardings)(params)

    def batch(self, step: int) -> dict[str, Passes]:
        sharding = row_sharding(self.hardware.mesh, axis=1)
        batch = {}
        for name, rows in self.task.batch(step).items():
            passes = _into_passes(rows, self.per_pass[name], self.task.max_rows)
            batch[name] = passes._replace(rows=jax.device_put(passes.rows, sharding))
        return batch

    def advance(self, state: State, step: int) -> tuple[State, dict[str, Float[Array, ""]]]:
        return self.step(state, self.batch(step), self.task.seed, self.constants)

    def train(self, initial: Callable[[], dict[str, PyTree]], folder: Path) -> dict[str, Any]:
        """Trains to the last step, from the latest checkpoint in `folder` or from `initial`."""
        task, latest, best = self.task, Checkpoints(folder / "latest"), Checkpoints(folder / "best")
        first = latest.step or 0
        state = latest.restore(self.shapes, self.shardings) if first else self.start(initial())
        note, best_step = f"dev_{task.measure}", best.step or 0
        lowest = best.notes()[note] if best_step else math.inf
        saved_at = time.monotonic()
        unread: list[tuple[int, dict[str, Array]]] = []

        with (
            SummaryWriter(str(folder / "logs"), purge_step=first + 1) as writer,
            progress(folder.name, task.steps, "step", done=first) as bar,
        ):

            def log(split: str, measure: str, step: int, values: Mapping[str, Any]) -> float:
                for name, value in values.items():
                    writer.add_scalar(f"{split}/{name}_{measure}", float(value), step)
                if not math.isfinite(total := sum(map(float, values.values()))):
                    raise UserError(
                        f"{folder.name}: the {split} {measure} is {total} at step {step}; "
                        "lower the learning rate and train in a new workdir"
                    )
                return total

            for step in range(first + 1, task.steps + 1):
                state, losses = self.advance(state, step - 1)
                unread.append((step, losses))
                scoring = step % task.dev_every == 0 or step == task.steps
                overdue = time.monotonic() - saved_at > 60 * self.hardware.checkpoint_minutes
                saving = overdue or step % task.steps_per_epoch == 0
                # Losses are read a step late, so that the device has work while the host waits.
                while len(unread) > (0 if scoring or saving else 1):
                    loss = log("train", "loss", *unread.pop(0))
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                    bar.update()
                if scoring:
                    value = log("dev", task.measure, step, task.dev(state.params, self.hardware))
                    logger.info(
                        "%s: dev %s %.3f at step %d", folder.name, task.measure, value, step
                    )
                    # A continued run may repeat steps that the best checkpoint has already beaten.
                    if value < lowest and step > best_step:
                        best.save(step, state.params, **{note: value})
                        lowest, best_step = value, step
                if saving:
                    latest.save(step, state)
                    saved_at = time.monotonic()
        return {"steps": task.steps, "best_step": best_step, note: lowest}


def best_params(folder: Path, shapes: PyTree, hardware: Hardware) -> PyTree:
    """The part that `shapes` names of what did best on dev, in the stage that filled `folder`."""
    require_finished(folder.parent, folder.name)
    return Checkpoints(folder / "best").restore(shapes, state_shardings(shapes, hardware.mesh))


def map_rows(
    function: Callable[[PyTree, PyTree], Float[Array, "rows ..."]],
    params: PyTree,
    rows: PyTree,
    hardware: Hardware,
    cpu_rows: int = 1,
) -> Float[np.ndarray, "rows ..."]:
    """A jitted function of parameters and rows, over any number of rows, a pass at a time."""
    count, sharding = _row_count(rows), row_sharding(hardware.mesh)
    passes = _into_passes(rows, _rows_per_pass(hardware, count, cpu_rows), count)
    parts = (jax.tree.map(operator.itemgetter(index), passes.rows) for index in range(passes.used))
    outputs = [np.asarray(function(params, jax.device_put(part, sharding))) for part in parts]
    return np.concatenate(outputs)[:count]
