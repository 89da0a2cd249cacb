"""Training curves as TensorBoard event files."""

import tempfile
from pathlib import Path
from typing import Any

from sst_ray import storage


def write_curve(run: str, stage: str, record: dict[str, Any]) -> None:
    """The file is replaced by a longer one that starts alike, so TensorBoard follows it as if it grew."""
    if not record.get("curve"):
        return
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event

    with tempfile.TemporaryDirectory() as folder:
        writer = EventsWriter(f"{folder}/events")
        for step, _, loss, rate, clock in record["curve"]:
            values = [{"tag": "loss", "simple_value": loss}, {"tag": "learning_rate", "simple_value": rate}]
            writer.write_event(Event(wall_time=clock, step=int(step), summary={"value": values}))
        writer.close()
        storage.write_bytes(
            f"{run}/tensorboard/{stage}/events.out.tfevents.0", next(Path(folder).iterdir()).read_bytes()
        )
