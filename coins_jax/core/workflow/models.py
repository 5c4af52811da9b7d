"""A workdir's models: what each stage trained and, under adapters, the frozen base."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.nn import parameters
from coins_jax.core.nn.parameters import Params
from coins_jax.core.nn.pretrained import Pretrained, pinned
from coins_jax.core.parallel.mesh import place, state_shardings
from coins_jax.core.parallel.microbatches import Hardware
from coins_jax.core.training import checkpoints
from coins_jax.core.training.trainer import Task, Trainer
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.stages import BASE, Stage


class ModelStore:
    """Reads parameters onto a mesh of `devices`, or onto the hardware's own."""

    def __init__(self, workdir: Path, hardware: Hardware, find: Callable[[str], Pretrained]):
        self.workdir, self.hardware, self._find = workdir, hardware, find
        self.checkpoint = functools.cache(functools.partial(checkpoints.trained, workdir))

    def _restore(self, stage: str, name: str, shapes: Params, devices: Any) -> Params:
        shardings = state_shardings(shapes, devices or self.hardware.mesh)
        return self.checkpoint(stage).restore({name: shapes}, {name: shardings})[name]

    def trained(self, stage: str, name: str, shapes: Params, devices: Any = None) -> Params:
        """What `stage` trained of the model `name`, at its best on dev."""
        return self._restore(stage, name, parameters.trainable(shapes), devices)

    def base(self, shapes: Params, devices: Any = None) -> Params:
        """The frozen parameters: the workdir's own copy, or those of the model that it names."""
        if not (frozen := parameters.frozen(shapes)):
            return {}
        if stages.read_record(self.workdir, BASE):
            return self._restore(BASE, BASE, frozen, devices)
        named = stages.read_run_config(self.workdir)[BASE]
        if (found := self._find(pinned(named))).reference != named:
            raise UserError(
                f"{named['model']} has changed since the adapters of {self.workdir} were trained "
                "on it; restore it"
            )
        shardings = state_shardings(frozen, devices or self.hardware.mesh)
        return place(parameters.select(found.params(), frozen), shardings)

    def params(self, stage: str, name: str, shapes: Params, devices: Any = None) -> Params:
        """The whole model."""
        trained = self.trained(stage, name, shapes, devices)
        return parameters.overlay(self.base(shapes, devices), trained)

    def trainer(self, task: Task, shapes: dict[str, Params]) -> Trainer:
        return Trainer(task, shapes, self.hardware, self.base)


class Base(NamedTuple):
    """What a new run's adapters would lie on."""

    # A published model and its revision.
    reference: Mapping[str, str] | None = None
    # The frozen parameters, given the model's shapes, if the workdir has to keep a copy.
    copy: Callable[[Params], Params] | None = None

    @classmethod
    def of_run(cls, store: ModelStore) -> "Base":
        has_copy = stages.read_record(store.workdir, BASE)
        return cls(
            stages.read_run_config(store.workdir).get(BASE), store.base if has_copy else None
        )

    def stages(self, store: ModelStore, shapes: Params) -> list[Stage]:
        if not ((copy := self.copy) and parameters.frozen(shapes)):
            return []

        def save(folder: Path) -> dict[str, Any]:
            layout = state_shardings(parameters.frozen(shapes), store.hardware.mesh)
            checkpoints.Checkpoint(folder).save({BASE: place(copy(shapes), layout)})
            return {}

        return [Stage(BASE, save, verify=lambda: store.checkpoint(BASE))]
