"""What a training stage shows as it goes: a bar, TensorBoard curves, and an end if it diverges."""

import math
import time
from collections.abc import Mapping
from typing import Any, Self

from etils.epath import Path
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.summary import scalar

from coins_jax.core import files, hosts
from coins_jax.core.errors import UserError
from coins_jax.core.progress import progress

FLUSH_SECONDS = 30


def diverged(folder: Path, what: str, step: int) -> UserError:
    return UserError(
        f"{folder.name}: {what} at step {step}; the checkpoints before it are intact, "
        "but lower the learning rate and train in a new workdir"
    )


class Curves:
    def __init__(self, folder: Path, done: int, steps: int):
        self.folder, self.logs = folder, folder / "logs"
        self.bar = progress(folder.name, steps, "step", done=done)
        self.unread: list[tuple[int, Mapping[str, Any]]] = []
        # TensorBoard drops what an interrupted run logged from this step on.
        self.events = [Event(step=done + 1, session_log=SessionLog(status=SessionLog.START))]
        # Not SummaryWriter: a full disk would kill its thread and leave the run waiting for it.
        self.writer: EventsWriter | None = None
        self.flushed_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()
        if self.writer:
            with files.naming(self.logs):
                self.writer.close()

    def add(self, split: str, measure: str, step: int, values: Mapping[str, Any]) -> float:
        """Logs each model's value, and returns their sum."""
        for name, value in values.items():
            summary = scalar(f"{split}/{name}_{measure}", float(value))
            self.events.append(Event(wall_time=time.time(), step=step, summary=summary))
        if not math.isfinite(total := sum(map(float, values.values()))):
            raise diverged(self.folder, f"the {split} {measure} is {total}", step)
        return total

    def add_step(self, step: int, losses: Mapping[str, Any]) -> None:
        """Losses are read a step late, so that the device has work while the host waits."""
        self._read()
        self.unread.append((step, losses))
        if time.monotonic() - self.flushed_at > FLUSH_SECONDS:
            self._write()

    def flush(self) -> None:
        self._read()
        self._write()

    def _read(self) -> None:
        while self.unread:
            loss = self.add("train", "loss", *self.unread.pop())
            self.bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            self.bar.update()

    def _write(self) -> None:
        events, self.events, self.flushed_at = self.events, [], time.monotonic()
        if not hosts.is_leader():
            return
        with files.naming(self.logs):
            if not self.writer:
                self.logs.mkdir(parents=True, exist_ok=True)
                self.writer = EventsWriter(str(self.logs / "events"))
            for event in events:
                self.writer.write_event(event)
            self.writer.flush()
