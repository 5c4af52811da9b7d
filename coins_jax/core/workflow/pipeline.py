"""A whole run of `train`: claims the workdir, runs the stages not yet done, writes the results."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import logging
import pathlib
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from etils.epath import Path

from coins_jax.core.errors import UserError
from coins_jax.core.io import files
from coins_jax.core.nn import precision
from coins_jax.core.parallel import hosts, mesh
from coins_jax.core.parallel.loads import duration
from coins_jax.core.progress import counted
from coins_jax.core.training import checkpoints
from coins_jax.core.workflow import stages
from coins_jax.core.workflow.sharing import Store
from coins_jax.core.workflow.stages import REPORT, RESULTS, Stage

logger = logging.getLogger(__name__)

LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers", "numpy")


@dataclasses.dataclass(frozen=True)
class Pipeline:
    # The last stage's summary is the head of results.json.
    stages: Sequence[Stage]
    # For config.json, with the `system`.
    config: Mapping[str, Any]
    # What a continued run must share with the first. It reads every input, the weights too.
    identity: Callable[[], Mapping[str, Any]]
    # Refuses a starting model that is gone or damaged. Only training needs that.
    require_origin: Callable[[], object]
    # The text of each file beside the stages' folders.
    texts: Mapping[str, Callable[[], str]]
    # For results.json: what was run, and on which data.
    run: Mapping[str, Any]
    data: Mapping[str, Any]
    # The folders of the code that results depend on.
    packages: Sequence[pathlib.Path]
    # The parameters that a token passes through, for the time estimate.
    weights: int
    # The page for a workdir that has its results.
    report: Callable[[Path], str]
    # The files of a method that another package has registered.
    plugins: Sequence[pathlib.Path] = ()

    def execute(
        self, workdir: Path, *, redo: str | None, reuse: bool, shared: Path | None = None
    ) -> dict[str, Any]:
        """Runs or continues the stages in `workdir`, and returns what results.json holds."""
        names = [stage.name for stage in self.stages]
        self._require_stage(redo)
        own_code, code = self._code()
        config = {**self.config, "identity": self.identity()}

        def run(at: int, stage: Stage) -> None:
            def accepts(theirs: str) -> bool:
                is_redone = redo in names[: at + 1]
                return not is_redone and (reuse or theirs in (code, own_code))

            compute = functools.partial(stages.run, workdir, stage, code)
            if not shared:
                return compute()
            # `auto` means another type on another machine.
            settled = {key: self.run[key] for key in ("dtype", "int8")}
            store = Store(shared, workdir, {**config["identity"], **settled}, code)
            store.provide(stage, self.stages[:at], accepts, compute)

        with contextlib.ExitStack() as held:

            def begin() -> list[str]:
                held.enter_context(stages.claim(workdir, config, [*self.texts, *names]))
                pending = self._pending(workdir, code, redo, reuse)
                stages.prepare(workdir, self.stages, code, redo)
                self._announce(workdir, pending)
                for name, text in self.texts.items() if pending else ():
                    with files.replacing(workdir / name) as file:
                        file.write(text())
                return [stage.name for stage in pending]

            def end() -> dict[str, Any]:
                if pending or not (workdir / RESULTS).exists():
                    files.write_json(workdir / RESULTS, self._results(workdir, code))
                if pending or not (workdir / REPORT).exists():
                    with files.replacing(workdir / REPORT) as file:
                        file.write(self.report(workdir))
                return files.read_json(workdir / RESULTS)

            # Batches are sized by the memory, and all hosts must cut the same ones.
            machine = {"the code": code, "their devices' memory": mesh.device_memory()}
            _require_alike({**config["identity"], **self.run, **machine})
            pending = hosts.on_leader(begin)
            require_shared(workdir)
            for at, stage in enumerate(self.stages):
                if stage.name in pending:
                    run(at, stage)
            return hosts.on_leader(end)

    def preview(self, workdir: Path, *, redo: str | None, reuse: bool) -> list[Stage]:
        """The stages that `execute` would run, or its refusal. Nothing is written."""
        self._require_stage(redo)
        config = {**self.config, "identity": self.identity()}
        stages.require_free(workdir, config, [*self.texts, *(stage.name for stage in self.stages)])
        return self._pending(workdir, self._code()[1], redo, reuse)

    def _require_stage(self, redo: str | None) -> None:
        if redo and redo not in (names := [stage.name for stage in self.stages]):
            raise UserError(f"--redo={redo}: no such stage; use one of {', '.join(names)}")

    def _code(self) -> tuple[str, str]:
        """Its hash without the plugins, and with them."""
        sources = [path for root in self.packages for path in sorted(root.rglob("*.py"))]
        return files.hash_files(sources), files.hash_files([*sources, *self.plugins])

    def _pending(self, workdir: Path, code: str, redo: str | None, reuse: bool) -> list[Stage]:
        if pending := stages.plan(workdir, self.stages, code, redo=redo, reuse=reuse):
            self._check_inputs(workdir, pending)
        return pending

    def _check_inputs(self, workdir: Path, pending: Sequence[Stage]) -> None:
        """Before anything is deleted: whatever the pending stages will read."""
        if any(stage.dry_trainer for stage in pending):
            self.require_origin()
        kept = [stage for stage in self.stages if stage not in pending]
        for stage in kept:
            if stage.dry_trainer:
                checkpoints.trained(workdir, stage.name)
            try:
                for name in stage.outputs:
                    (workdir / name).stat()
                stage.verify()
            except (UserError, OSError) as error:
                raise UserError(f"{error}; to make it anew, add --redo={stage.name}") from error
        earlier = files.read_json(workdir / RESULTS) if (workdir / RESULTS).exists() else None
        if kept and earlier and earlier["data"]["splits"] != self.data["splits"]:
            raise UserError(
                f"{workdir} was trained on other splits than this release makes of its data; "
                f"add --redo={self.stages[0].name}, or choose another --workdir"
            )

    def describe_data(self) -> None:
        if self.data["bundled_sample"]:
            logger.info(
                "No data named: using the bundled sample, which is small and model-written. "
                "Its scores say nothing about real data."
            )
        sizes = {name: split["size"] for name, split in self.data["splits"].items()}
        logger.info("Data: %s", counted(sizes))
        logger.info("Removed: %s", counted(self.data["removed"]))

    def _announce(self, workdir: Path, pending: Sequence[Stage]) -> None:
        self.describe_data()
        if not pending:
            logger.info("Every stage has finished in %s.", workdir)
            return
        logger.info(
            "To run in %s on %s, at a rough estimate for one device: %s",
            self.run["dtype"] + " and int8" * self.run["int8"],
            jax.default_backend(),
            ", ".join(f"{stage.name} {duration(self.seconds_here(stage))}" for stage in pending),
        )

    def seconds_here(self, stage: Stage) -> float:
        """On one device. Whole stages reach about 0.6 of the speed of a bare matrix product."""
        speed = 0.6 * precision.matmul_speed(self.run["dtype"])
        return 2 * self.weights * stage.tokens / speed + stage.seconds

    def _results(self, workdir: Path, code: str) -> dict[str, Any]:
        records = {stage.name: stages.read_record(workdir, stage.name) for stage in self.stages}
        return records[self.stages[-1].name].pop("summary") | {
            "run": self.run,
            "data": self.data,
            "stages": {
                name: {key: record[key] for key in ("code", "seconds")} | record.get("summary", {})
                for name, record in records.items()
            },
            "versions": {"code": code}
            | {name: importlib.metadata.version(name) for name in ("coins-jax", *LIBRARIES)},
        }


# From a config's values by dotted key, a workdir, and a number of imagined devices or 0.
Build = Callable[[Mapping[str, Any], Path, int], Pipeline]


def _require_alike(facts: Mapping[str, Any]) -> None:
    first, *others = hosts.each(lambda: facts)
    for other in others:
        if differing := [key for key in {**first, **other} if first.get(key) != other.get(key)]:
            raise UserError(
                f"the hosts differ in {', '.join(differing)}; give all the same command and files"
            )


def require_shared(folder: Path) -> None:
    """Refuses a folder that is not the same one on every host."""
    if hosts.count() == 1:
        return
    probe = folder / hosts.on_leader(lambda: files.draft_of(folder / uuid.uuid4().hex).name)
    hosts.on_leader(lambda: probe.write_text("probe"))
    seen = hosts.each(probe.exists)
    hosts.on_leader(probe.unlink)
    if not all(seen):
        raise UserError(
            f"host {seen.index(False)} does not see the first host's {folder}; "
            "name a --workdir at gs:// or on a shared file system"
        )
