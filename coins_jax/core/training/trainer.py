"""The one trainer. A task gives it parameters, a loss and batches addressed by step.

A task trains one or more named models side by side. Each has its own rows in a batch, its own
gradient clipping and its own optimiser state. Frozen parameters are held once for all of them.
"""

import dataclasses
import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from etils.epath import Path
from jaxtyping import Array, Bool, Float, Int, Key, PyTree

from coins_jax.core.errors import Stopped, out_of_memory
from coins_jax.core.nn import kernels, parameters
from coins_jax.core.nn.layers import cast_kernels
from coins_jax.core.nn.precision import matmul_speed
from coins_jax.core.nn.work import Work
from coins_jax.core.parallel import hosts
from coins_jax.core.parallel.loads import bytes_of
from coins_jax.core.parallel.mesh import (
    device_memory,
    place,
    replicated,
    row_sharding,
    state_shardings,
)
from coins_jax.core.parallel.microbatches import (
    REMEDY,
    Hardware,
    Microbatches,
    into_microbatches,
    microbatch_rows,
    row_count,
)
from coins_jax.core.training.checkpoints import Progress

logger = logging.getLogger(__name__)

# (one model's parameters, rows, a dropout key for each row, *constants) -> each row's loss.
# Rows carry weights that already hold the whole batch's denominator, so microbatches add up, and
# a row of zeros must add nothing.
Loss = Callable[..., Float[Array, " rows"]]
# A value for `dev_every`: only the last step is scored, so its parameters are the ones kept.
LAST_STEP_ONLY = sys.maxsize
# The share of a device's memory that is planned for. The compiler needs the rest.
ROOM = 0.8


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
    dev: Callable[[dict[str, PyTree], Hardware], Mapping[str, float]]
    dev_every: int
    seed: int
    # For the log of speed: what one model's rows are worth, and the type of their products.
    work: Callable[[PyTree], Work]
    dtype: str
    int8: bool = False
    measure: str = "loss"
    # Further arrays that the loss reads.
    constants: tuple[PyTree, ...] = ()
    # Rows that keep a CPU busy. The fewer, the less of a step's last microbatch is padding.
    cpu_rows: int = 1
    # From the parameters in training to those that are scored on dev and kept.
    outcome: Callable[[dict[str, PyTree]], dict[str, PyTree]] = dict


class State(NamedTuple):
    step: Int[Array, ""]
    # Those that are trained.
    params: dict[str, PyTree]
    optimizer: dict[str, PyTree]


@jax.jit
def _all_finite(array: Array) -> Bool[Array, ""]:
    return jnp.isfinite(array).all()


def _is_finite(tree: PyTree) -> bool:
    # Array by array: a few small programs compile far sooner than one for the whole tree.
    return all(map(_all_finite, jax.tree.leaves(tree)))


def _accumulate(
    loss: Loss,
    params: PyTree,
    shardings: PyTree,
    microbatches: Microbatches,
    key: Key[Array, ""],
) -> tuple[Float[Array, ""], PyTree]:
    microbatch_size = jax.tree.leaves(microbatches.rows)[0].shape[1]

    def add_microbatch(index: Array, total: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        rows = jax.tree.map(lambda array: array[index], microbatches.rows)
        numbers = index * microbatch_size + jnp.arange(microbatch_size)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, numbers)
        value, gradients = jax.value_and_grad(lambda p: loss(p, rows, keys).sum())(params)
        gradients = jax.lax.with_sharding_constraint(gradients, shardings)
        return jax.tree.map(jnp.add, total, (value, gradients))

    nothing = jnp.float32(0), jax.tree.map(jnp.zeros_like, params)
    return jax.lax.fori_loop(0, microbatches.used, add_microbatch, nothing)


class Trainer:
    """`base` gives a model's frozen parameters on the mesh, from its shapes."""

    def __init__(
        self,
        task: Task,
        shapes: dict[str, PyTree],
        hardware: Hardware,
        base: Callable[[PyTree], PyTree] = lambda _: {},
    ):
        self.task, self.models, self.hardware, self._base = task, shapes, hardware, base
        self.shapes = self._state_shapes({n: parameters.trainable(s) for n, s in shapes.items()})
        self.shardings = state_shardings(self.shapes, hardware.mesh)
        frozen = parameters.frozen(next(iter(shapes.values())))
        self.frozen_shapes = jax.eval_shape(self._cast, frozen)
        laid_out = self.frozen_shapes if task.int8 else frozen
        self.frozen_shardings = state_shardings(laid_out, hardware.mesh)
        packer = ThreadPoolExecutor(1)
        self._packed = functools.lru_cache(maxsize=3)(lambda step: packer.submit(task.batch, step))
        outputs = self.shardings, replicated(hardware.mesh)
        self._layout: dict[str, Any] = {"donate_argnums": 0, "out_shardings": outputs}
        self.step = kernels.jit(self._step, task.dtype, **self._layout)

    @functools.cached_property
    def frozen(self) -> PyTree:
        return self._cast(self._base(next(iter(self.models.values()))))

    def _cast(self, frozen: PyTree) -> PyTree:
        return cast_kernels(frozen, self.task.dtype, self.task.int8, backward=True)

    @functools.cached_property
    def sample(self) -> list[Mapping[str, PyTree]]:
        """The first batches, which stand for all."""
        return [self.task.batch(step) for step in range(min(self.task.steps, 16))]

    @functools.cached_property
    def microbatch_size(self) -> dict[str, int]:
        def choose(name: str) -> int:
            most = ROOM * device_memory() - sum(self.state_bytes.values())
            if math.isfinite(most):
                most /= self.row_bytes(name)
            batches = [row_count(batch[name]) for batch in self.sample]
            return microbatch_rows(self.hardware, batches, self.task.cpu_rows, most)

        return {name: choose(name) for name in self.models}

    @property
    def state_bytes(self) -> dict[str, int]:
        """On each device. The models of a step run one after the other."""
        shapes, shardings = self.shapes, self.shardings
        models = [bytes_of(shapes.params[name], shardings.params[name]) for name in self.models]
        frozen = bytes_of(self.frozen_shapes, self.frozen_shardings)
        return {
            "parameters": sum(models) + frozen + bytes_of(self.task.constants),
            "optimiser": bytes_of(shapes.optimizer, shardings.optimizer),
            # Each model's sum, and what one microbatch adds.
            "gradients": sum(models) + max(models),
        }

    def row_bytes(self, name: str) -> int:
        """What the backward pass of one row needs, before the compiler fuses any of it away."""

        def backward(params: PyTree, frozen: PyTree, rows: PyTree, constants: PyTree) -> PyTree:
            keys = jax.random.split(jax.random.key(0), row_count(rows))
            return jax.vjp(lambda p: self._loss(frozen, constants)(p, rows, keys), params)[1]

        def saved(count: int) -> int:
            rows = jax.tree.map(lambda array: array[:1].repeat(count, 0), self.sample[0][name])
            weights = self.shapes.params[name], self.frozen_shapes
            return bytes_of(jax.eval_shape(backward, *weights, rows, self.task.constants))

        return saved(3) - saved(2)

    def _loss(self, frozen: PyTree, constants: tuple[PyTree, ...]) -> Loss:
        def loss(trained: PyTree, rows: PyTree, keys: Key[Array, " rows"]) -> Float[Array, " rows"]:
            return self.task.loss(parameters.overlay(frozen, trained), rows, keys, *constants)

        return loss

    @functools.cached_property
    def constants(self) -> tuple[PyTree, ...]:
        return place(self.task.constants, replicated(self.hardware.mesh))

    def _state_shapes(self, trained: dict[str, PyTree]) -> State:
        """The optimiser's moments get their parameters' specs, and so are sharded alike."""
        state = jax.eval_shape(self._initial_state, trained)

        def with_specs(moments: PyTree, specs: PyTree) -> PyTree:
            def is_alike(part: PyTree) -> bool:
                return isinstance(part, dict) and part.keys() == specs.keys()

            return jax.tree.map(lambda p: specs if is_alike(p) else p, moments, is_leaf=is_alike)

        optimizer = {name: with_specs(state.optimizer[name], trained[name]) for name in trained}
        return State(state.step, trained, optimizer)

    def _initial_state(self, params: dict[str, PyTree]) -> State:
        optimizer = {name: self.task.optimizer.init(model) for name, model in params.items()}
        return State(jnp.int32(0), params, optimizer)

    def _step(
        self,
        state: State,
        batch: dict[str, Microbatches],
        seed: Int[Array, ""],
        frozen: PyTree,
        constants: tuple[PyTree, ...],
    ) -> tuple[State, dict[str, Float[Array, ""]]]:
        loss = self._loss(frozen, constants)
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step), len(batch))
        params, optimizer, losses = {}, {}, {}
        for (name, microbatches), key in zip(batch.items(), keys, strict=True):
            model, shardings = state.params[name], self.shardings.params[name]
            with jax.sharding.use_abstract_mesh(self.hardware.mesh.abstract_mesh):
                losses[name], gradients = _accumulate(loss, model, shardings, microbatches, key)
            updates, optimizer[name] = optax.with_extra_args_support(self.task.optimizer).update(
                gradients, state.optimizer[name], model, value=losses[name]
            )
            params[name] = optax.apply_updates(model, updates)
        return State(state.step + 1, params, optimizer), losses

    def start(self, params: dict[str, PyTree]) -> State:
        """The state before the first step; no device ever holds more than its shards of it."""
        params = place(params, self.shardings.params)
        return jax.jit(self._initial_state, donate_argnums=0, out_shardings=self.shardings)(params)

    def _batch(self, step: int) -> Mapping[str, PyTree]:
        """The next step's batch is packed meanwhile, so that the device need not wait for it."""
        packed = self._packed(step)
        self._packed(step + 1)
        return packed.result()

    def work(self, step: int) -> tuple[int, float]:
        """A step's real tokens and their FLOPs."""
        works = {name: self.task.work(rows) for name, rows in self._batch(step).items()}
        flops = sum(work.training_flops(self.models[name]) for name, work in works.items())
        return sum(work.tokens for work in works.values()), flops

    def microbatches(self, step: int) -> dict[str, Microbatches]:
        return {
            name: into_microbatches(rows, self.microbatch_size[name], self.task.max_rows)
            for name, rows in self._batch(step).items()
        }

    def advance(self, state: State, step: int) -> tuple[State, dict[str, Float[Array, ""]]]:
        sharding = row_sharding(self.hardware.mesh, axis=1)
        batch = {
            name: microbatches._replace(rows=place(microbatches.rows, sharding))
            for name, microbatches in self.microbatches(step).items()
        }
        return self.step(state, batch, self.task.seed, self.frozen, self.constants)

    def trace(self) -> jax.stages.Traced:
        """The step on shapes alone, so also on a mesh of imagined devices."""

        def outline(array: Any, sharding: Any = None) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        of_rows = functools.partial(outline, sharding=row_sharding(self.hardware.mesh, axis=1))
        batch = {
            name: microbatches._replace(rows=jax.tree.map(of_rows, microbatches.rows))
            for name, microbatches in self.microbatches(0).items()
        }
        state = jax.tree.map(outline, self.shapes, self.shardings)
        frozen = jax.tree.map(outline, self.frozen_shapes, self.frozen_shardings)
        constants = jax.tree.map(outline, self.task.constants)
        return jax.jit(self._step, **self._layout).trace(state, batch, 0, frozen, constants)

    @out_of_memory("training", REMEDY)
    def train(self, initial: Callable[[], dict[str, PyTree]], folder: Path) -> dict[str, Any]:
        """Trains to the last step, from the latest checkpoint in `folder` or from `initial`."""
        # Imported here, because tensorboardX imports PyTorch if it is there.
        from coins_jax.core.training.curves import Curves, diverged

        task, progress = self.task, Progress(folder)
        latest = progress.resume()
        state = latest.restore(self.shapes, self.shardings) if latest else self.start(initial())
        done, saved_at = int(state.step), time.monotonic()

        def log_step(step: int, losses: Mapping[str, Array]) -> tuple[bool, bool]:
            curves.add_step(step, losses, *self.work(step - 1))
            minutes = (time.monotonic() - saved_at) / 60
            return hosts.must_stop(), minutes >= self.hardware.checkpoint_minutes

        def score(step: int, params: dict[str, PyTree]) -> None:
            whole = {name: parameters.overlay(self.frozen, part) for name, part in params.items()}
            value = curves.add("dev", task.measure, step, task.dev(whole, self.hardware))
            logger.info("%s: dev %s %.3f at step %d", folder.name, task.measure, value, step)
            hosts.each(curves.flush)
            progress.offer(step, params, value)

        limit = matmul_speed(task.dtype, task.int8 and bool(self.frozen)) * self.hardware.mesh.size
        with Curves(folder, done, task.steps, limit) as curves:
            for step in range(done + 1, task.steps + 1):
                state, losses = self.advance(state, step - 1)
                stopping, overdue = hosts.anywhere(functools.partial(log_step, step, losses))
                is_last = step == task.steps
                scoring = is_last or step % task.dev_every == 0
                saving = not is_last and (stopping or overdue or step % task.steps_per_epoch == 0)
                if scoring or saving:
                    hosts.each(curves.flush)
                    # The loss was taken before the update, so the update needs its own check.
                    if not _is_finite(state):
                        raise diverged(folder, "the update is not finite", step)
                if scoring:
                    score(step, task.outcome(state.params))
                if saving:
                    progress.save(step, state)
                    saved_at = time.monotonic()
                    if stopping:
                        logger.info("%s: saved at step %d", folder.name, step)
                        raise Stopped
        summary = {"steps": task.steps, "best_step": progress.best_step}
        return summary | {f"dev_{task.measure}": progress.lowest}
