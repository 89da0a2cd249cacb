import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import COLOURS, class_tars, picture

from benchmarks.scale.store import wait_for
from sst_ray.config.schedule import Augment
from sst_ray.config.train import Round
from sst_ray.data.images.load import Loaded, load
from sst_ray.data.rows import make_rows
from sst_ray.data.sources.source import list_source
from sst_ray.data.streaming.batches import BatchStream
from sst_ray.data.streaming.slices import shuffled
from sst_ray.engine.training_progress import TrainingProgress
from sst_ray.methods.augmentation.augment import RANDOMS_PER_IMAGE, augment
from sst_ray.planning.slices import cut
from sst_ray.runtime.inline import load_in_threads

quick = settings(max_examples=30, deadline=None, derandomize=True, database=None)


def numbered(count):
    return make_rows([f"{number}.jpg" for number in range(count)], file="nowhere")


def stream_of(rows, batch, seed=0, memory=1 << 30):
    return BatchStream(rows, 16, batch, seed, memory, load_in_threads, shuffle_bytes=memory // 2)


@quick
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(0, 40), st.integers(0, 99))
def test_slices_are_disjoint_and_do_not_depend_on_listing_order(sizes, spare, seed):
    rows = numbered(sum(sizes) + spare)

    def slices(listed):
        rounds = [Round(images=size) for size in sizes]
        keys = shuffled(listed, seed)["key"].to_pylist()
        return [keys[part.start :][: part.images] for _, part in cut([len(keys)], rounds, Round())]

    drawn = slices(rows)
    assert [len(keys) for keys in drawn] == sizes
    assert len(set(itertools.chain(*drawn))) == sum(sizes)
    assert slices(rows.take(np.arange(len(rows))[::-1])) == drawn


def test_a_slice_of_sorted_storage_is_a_fair_draw_that_follows_the_seed():
    first, second = (shuffled(numbered(10_000), seed)["key"].to_pylist()[:1000] for seed in (0, 1))
    per_tenth = np.bincount([int(key.removesuffix(".jpg")) // 1000 for key in first])
    assert per_tenth.min() > 65
    assert len(set(first) & set(second)) < 150


@quick
@given(st.integers(1, 130), st.sampled_from([2, 7, 64]))
def test_any_count_gives_full_batches_and_each_image_once_an_epoch(count, batch):
    source = stream_of(numbered(count), batch)
    order = np.concatenate([source.step_rows(step) for step in range(2 * count // batch + 1)])
    assert len(order) == (2 * count // batch + 1) * batch
    assert sorted(order[:count]) == sorted(order[count : 2 * count]) == list(range(count))


def test_epochs_differ_and_the_seed_repeats_them():
    rows = numbered(64)
    assert list(stream_of(rows, 64).step_rows(0)) != list(stream_of(rows, 64).step_rows(1))
    assert (
        list(stream_of(rows, 64).step_rows(1))
        == list(stream_of(rows, 64).step_rows(1))
        != list(stream_of(rows, 64, 1).step_rows(1))
    )


@pytest.mark.parametrize("layout", ["tars", "parquet"])
def test_a_stream_larger_than_memory_is_mixed_and_complete_though_stored_by_class(tmp_path, layout):
    if layout == "tars":
        class_tars(tmp_path, 200, 0)
    else:
        names, random = np.repeat(list(COLOURS), 200), np.random.default_rng(0)
        table = pa.table({"image": [picture(random, name) for name in names], "label": names})
        pq.write_table(table, tmp_path / "all.parquet", row_group_size=100)
    rows = list_source(str(tmp_path)).rows
    batches = list(itertools.islice(stream_of(rows, 30, memory=120 * 16 * 16 * 3).batches(0, slice(None)), 20))
    assert all(len(set(rows["label"].take(batch.rows).to_pylist())) == 3 for batch in batches)
    assert sorted(np.concatenate([batch.rows for batch in batches])) == list(range(600))
    everything = load(rows, 16).pixels
    assert all((batch.pixels == everything[batch.rows]).all() for batch in batches)


@pytest.mark.parametrize(("size", "least", "most"), [(4_000, 200, 300), (100_000, 3000, 4096)])
def test_a_window_takes_small_images_of_a_shard_in_runs_and_large_ones_singly(size, least, most):
    count = 50_000
    rows = make_rows(list(map(str, range(count))), file="a.tar", offset=np.arange(count) * size, size=size)
    source = stream_of(rows, 4096, memory=2 * 4096 * 16 * 16 * 3)
    assert least < (np.diff(np.sort(source.step_rows(0))) > 1).sum() < most
    assert len(np.unique([source.step_rows(step) for step in range(12)])) == 12 * 4096


def test_augmentation_is_separate_for_each_image_and_turns_are_exact():
    image = torch.randint(0, 256, (1, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    randoms = np.random.default_rng(0).random((200, RANDOMS_PER_IMAGE))
    views = augment(image.expand(200, -1, -1, -1), randoms, 8, Augment(least_area=1, turn=True)).round().byte()
    plain = image[0].permute(2, 0, 1)
    expected = {tuple(v.rot90(turns, (1, 2)).flatten().tolist()) for v in (plain, plain.flip(2)) for turns in range(4)}
    assert {tuple(view.flatten().tolist()) for view in views} == expected


def test_a_schedule_that_runs_out_of_time_still_reaches_its_end():
    progress = TrainingProgress(1000)
    shares = [progress.advance()[1] for _ in range(100)]
    progress.steps_in_time = 9
    while not progress.finished:
        shares.append(progress.advance()[1])
    assert len(shares) == 109
    assert np.diff(shares[99:]) == pytest.approx(0.1)


def test_later_epochs_of_a_streamed_set_come_from_the_disk_copy(tmp_path, monkeypatch):
    monkeypatch.setenv("SST_RAY_CACHE", str(tmp_path / "cache"))
    rows, decoded = list_source(str(class_tars(tmp_path / "stream", 32, 0))).rows, []

    def counting(pieces, frame):
        decoded.extend(key for piece in pieces for key in piece["key"].to_pylist())
        return load_in_threads(pieces, frame)

    batches = BatchStream(rows, 16, 8, 0, 16 * 768, counting, reused=True).batches(0, slice(None))
    expected = load(rows, 16).pixels
    for step, batch in enumerate(itertools.islice(batches, 60)):
        assert (batch.pixels == expected[batch.rows]).all()
        if step == 24:
            assert len(decoded) == len(set(decoded)) == 96
            (copy,) = (tmp_path / "cache/copies").iterdir()
            with copy.open("r+b") as file:  # as a crash might leave it
                file.seek(100)
                file.write(bytes(100))
    assert len(decoded) == 97
    batches.close()
    assert not copy.exists()


def test_reads_end_where_windows_and_epochs_do():
    read = []

    def counting(pieces, frame):
        read.append(sum(map(len, pieces)))
        return (Loaded(np.zeros((len(piece), 16, 16, 3), np.uint8), {}) for piece in pieces)

    list(
        itertools.islice(
            BatchStream(numbered(250), 16, 2, 0, 200 * 768, counting, shuffle_bytes=100 * 768).batches(0, slice(None)),
            126,
        )
    )
    assert {100, 200, 250, 350} <= set(np.cumsum(read))


def test_one_epoch_reads_each_image_once_and_one_batch_more(tmp_path):
    rows, read = list_source(str(class_tars(tmp_path / "stream", 80, 0))).rows, []

    def counting(pieces, frame):
        read.extend(map(len, pieces))
        return load_in_threads(pieces, frame)

    batches = BatchStream(rows, 16, 8, 0, 200 * 768, counting).batches(0, slice(None), likely_end=30)
    assert len({row for batch in itertools.islice(batches, 30) for row in batch.rows}) == 240
    wait_for(lambda: sum(read) > 240, 5)
    assert sum(read) == 248
