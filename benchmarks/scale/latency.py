"""One epoch of ResNet-18 under TorchTrainer, from a local disk and from S3 with 30 ms added to each request."""

import os
from pathlib import Path
from unittest import mock

import pyarrow as pa

from benchmarks.scale.growth import repeated
from benchmarks.scale.store import s3_server
from benchmarks.speed.markdown import spread
from benchmarks.speed.timing import steady_rate
from sst_ray.config.schedule import Schedule
from sst_ray.data.rows import with_columns
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming.slices import shuffled
from sst_ray.engine.fit import Fit
from sst_ray.models.spec import ModelSpec
from sst_ray.models.store import model_folder, save_model
from sst_ray.runtime.base import Runtime
from sst_ray.runtime.start import Placement, open_runtime
from sst_ray.tasks.targets import with_hard_targets

_SETS = {224: ("imagenet-photos", 512, 8), 64: ("eurosat/unlabeled", 8000, 64)}  # with the slice, and the batch
_CLASSES = ["a", "b"]


def measure(data: Path, scratch: Path, share: float) -> list[list[str]]:
    lines = [["Training", "From S3, over the local rate", "Bytes fetched, over the slice's"]]
    with (
        s3_server(scratch / "weed") as (fs, environment, relay),
        mock.patch.dict(os.environ, environment),
        open_runtime(Placement(), str(scratch)) as runtime,
    ):
        for size, density in ((224, 0.5), (64, 1), (64, 0.5)):
            name, images, batch = _SETS[size]
            images = max(24 * batch, round(share * images))
            folder = repeated(data / name, scratch / f"{size}-{density}", round(images / density))
            for shard in folder.iterdir():
                fs.pipe_file(f"bucket/{folder.name}/{shard.name}", shard.read_bytes())
            local, remote = (
                shuffled(list_source(source).rows, 0).slice(0, images)
                for source in (str(folder), f"s3://bucket/{folder.name}")
            )
            relay.delay, ratios, fetched = 0.03, [], []
            for repeat in range(3):
                relay.bytes_sent = 0
                order = [("local", local), ("remote", remote)][:: -1 if repeat % 2 else 1]
                rates = {place: _rate(runtime, scratch, rows, size, batch, repeat) for place, rows in order}
                ratios.append(rates["remote"] / rates["local"])
                fetched.append(relay.bytes_sent / sum(remote["size"].to_pylist()))
            lines.append(
                [f"{size} px, {density:.0%} of the shards' images", spread(ratios, ".2f"), spread(fetched, ".2f")]
            )
    return lines


def _rate(runtime: Runtime, scratch: Path, rows: pa.Table, size: int, batch: int, seed: int) -> float:
    spec, store = ModelSpec.of("resnet18", "scratch"), str(scratch / "stages")
    description = spec.describe(_CLASSES, size, size).model_copy(update={"stem_stride": None})
    save_model(spec.build(description, 0), model_folder(store, f"start-{size}"))
    labelled = with_columns(rows, label=[_CLASSES[number % 2] for number in range(len(rows))])
    memory = len(rows) * 3 * size**2 - 1  # so that the images are fetched while it trains
    fit = Fit(
        name="fit",
        store=store,
        model=f"start-{size}",
        tables=[with_hard_targets(labelled, _CLASSES)],
        schedule=Schedule(epochs=1, batch=batch, shuffle_mb=max(1, (memory // 2) >> 20)),
        seed=seed,
        memory=memory,
    )
    fit.store_inputs()
    runtime.train([fit])
    return steady_rate([(point[4], point[0] * batch) for point in fit.record()["curve"]])
