"""Passes the metrics and checkpoints of training to `ray.train.report`."""

import contextlib
import posixpath
import uuid
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray.train
from ray.train import Checkpoint, CheckpointUploadMode  # type: ignore[attr-defined]

from sst_ray import storage
from sst_ray.errors import StorageError


class TrainReporter:
    """Reports from another thread, since `ray.train.report` waits for the other workers and for Train's controller.

    Train accepts only checkpoints inside its own `folder`, while a stage resumes from the stage's. So Train's
    checkpoint is a `checkpoint.json` that holds the `url` of the real one.
    """

    def __init__(self, folder: str) -> None:
        self._folder, self._thread = folder, ThreadPoolExecutor(1)

    def report(self, metrics: dict[str, Any], saved: str | None) -> None:
        self._thread.submit(self._report, metrics, saved)

    def flush(self) -> None:
        self._thread.shutdown()

    def _report(self, metrics: dict[str, Any], saved: str | None) -> None:
        checkpoint = None
        if saved:
            with contextlib.suppress(StorageError):  # which training meets too; the other workers await this report
                checkpoint = self._pointer_to(saved)
        ray.train.report(metrics, checkpoint, checkpoint_upload_mode=CheckpointUploadMode.NO_UPLOAD)  # type: ignore[call-arg]

    def _pointer_to(self, url: str) -> Checkpoint:
        name, train_storage = f"checkpoint-{uuid.uuid4().hex}", ray.train.get_context().get_storage()
        storage.write_json(f"{self._folder}/{name}/checkpoint.json", {"url": url})
        return Checkpoint(posixpath.join(train_storage.experiment_fs_path, name), train_storage.storage_filesystem)
