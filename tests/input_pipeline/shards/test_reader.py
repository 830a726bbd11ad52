import dataclasses
import json
import multiprocessing
import os
import pickle
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numba
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from input_pipeline import loader
from input_pipeline.errors import DataError, UserError
from input_pipeline.jpeg.file_reader import compute_checksum, fetch_image, locate_ranges
from input_pipeline.loader import SkipLog, evaluation_batches
from input_pipeline.preprocessing import Compression, Preprocessing
from input_pipeline.shards.array_records import WRITER_OPTIONS, import_array_record, locate_records
from input_pipeline.shards.description import DESCRIPTION_FILE
from input_pipeline.shards.writer import prepare
from input_pipeline.sources.discover import open_dataset
from input_pipeline.support.file_ranges import FileRanges

SMALL = Preprocessing("rgb", resize_size=48, crop_size=(35, 35))


@numba.njit
def fetch_record(location, buffer):
    return fetch_image(location, buffer)[1]


def prepared(photos, out, **changes):
    prepare(open_dataset(str(photos)), dataclasses.replace(SMALL, **changes), out)
    return open_dataset(str(out))


def records(split):
    return [split.get(index) for index in range(len(split))]


def test_shards_hold_the_whole_data_set(photos, out):
    original, shards = open_dataset(str(photos)), prepared(photos, out)
    assert (shards.class_names, shards.fingerprint) == (original.class_names, original.fingerprint)
    assert set(shards.splits) == {"train", "validation", "test"}
    for name, split in original.splits.items():
        for index, (data, label) in enumerate(records(shards.splits[name])):
            assert (shards.splits[name].name(index), label) == (
                split.name(index),
                split.labels[index],
            )
            assert simplejpeg.decode_jpeg_header(data) == (48, 64, "YCbCr", "420")
            expected = Image.open(split.name(index)).resize((64, 48), Image.Resampling.BILINEAR)
            assert np.abs(simplejpeg.decode_jpeg(data) - np.asarray(expected, int)).mean() < 3


def test_a_hold_out_and_a_subset_are_the_same_as_on_the_originals(photos, out):
    original = dataclasses.replace(open_dataset(str(photos / "train")), mirror_safe=False)
    prepare(original, SMALL, out)
    shards = open_dataset(str(out), max_examples=3)
    subset = open_dataset(str(photos / "train"), max_examples=3)
    assert not shards.has_own_splits
    assert not shards.mirror_safe
    assert shards.fingerprint == subset.fingerprint
    with pytest.raises(UserError, match="resize_size is 48, not 256"):
        shards.check_serves(Preprocessing())


def test_quality_and_subsampling_are_the_configs(photos, out):
    data, _ = prepared(photos, out, jpeg_quality=50, subsampling="4:4:4").split("test").get(0)
    assert simplejpeg.decode_jpeg_header(data)[3] == "444"
    (file := out.parent / "record.jpg").write_bytes(data)
    assert Image.open(file).quantization[0][0] == 16  # The standard's table, which is quality 50.


def test_files_that_need_no_resize_or_cannot_have_one_are_kept_as_they_are(photos, out, tmp_path):
    native = prepared(photos, out, resize_mode="none")
    assert records(native.split("all")) == records(open_dataset(str(photos)).split("all"))
    Image.new("RGB", (1, 20000)).save(thin := photos / "test/cat/0 é.png")
    assert thin.read_bytes() in dict(records(prepared(photos, tmp_path / "thin").split("test")))


def test_bad_files_are_still_skipped_by_name_later(photos, out):
    (photos / "val/cat/1 é.png").write_bytes(b"")
    (photos / "val/Bär/0 é.png").write_bytes((photos / "val/Bär/1 é.png").read_bytes()[:200])
    result = prepare(open_dataset(str(photos)), SMALL, out)
    logs = {}
    for data in (photos, out):
        split = open_dataset(str(data)).split("validation")
        (batch,) = evaluation_batches(split, SMALL, batch_size=6, skipped=(log := SkipLog()))
        logs[data] = (batch["mask"].tolist(), batch["label"].tolist(), list(map(str, log.errors)))
    assert logs[out] == logs[photos]
    assert list(map(str, result.skipped)) == logs[out][2]
    assert (result.examples, len(result.skipped)) == (20, 2)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_and_worker_processes_read_the_same_records(photos, out):
    split = prepared(photos, out).split("train")
    expected, open_files = records(split), len(os.listdir("/dev/fd"))  # noqa: PTH208
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(records, [split] * 100)) == [expected] * 100
    assert len(os.listdir("/dev/fd")) <= open_files  # noqa: PTH208
    assert records(pickle.loads(pickle.dumps(split))) == expected
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(records(split) != expected), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_shards_can_be_moved_away_from_their_source(photos, out):
    expected = records(prepared(photos, out).split("all"))
    shutil.rmtree(photos)
    assert (
        records(open_dataset(str(out.rename(out.with_name("móved [1]")))).split("all")) == expected
    )


def test_a_flipped_bit_is_an_error_that_names_the_shard(photos, out, monkeypatch):
    prepared(photos, out)
    data = bytearray((file := Path(out, "train-00000.array_record")).read_bytes())
    data[1000] ^= 1
    file.write_bytes(data)
    monkeypatch.setattr(loader, "RETRY_SECONDS", ())
    with pytest.raises(DataError, match="train-00000"):
        next(evaluation_batches(open_dataset(str(out)).split("train"), SMALL, batch_size=32))


def test_kernels_read_shards_without_python_unless_the_manifest_is_older(photos, out, monkeypatch):
    def read_images():
        split = open_dataset(str(out)).split("all")
        return next(evaluation_batches(split, SMALL, batch_size=len(split)))["image"]

    prepared(photos, out)
    with monkeypatch.context() as patch:
        patch.delattr(loader, "read_example")
        actual = read_images()
    for file in out.glob("*-0*.json"):
        fields = json.loads(file.read_text())
        del fields["record_sizes"], fields["record_checksums"]
        file.write_text(json.dumps(fields))
    np.testing.assert_array_equal(actual, read_images())


@pytest.mark.parametrize("first_size", range(65_420, 65_430))  # Ends on each side of a block's end.
def test_a_kernel_reads_the_records_that_array_record_wrote(tmp_path, first_size):
    random, file = np.random.default_rng(first_size), tmp_path / "shard"
    sizes = [first_size, 1, 0, 127, 128, 16_383, 16_384, 2**21, *random.integers(9, 70_000, 20)]
    expected = [np.frombuffer(random.bytes(size), np.uint8) for size in sizes]
    with closing(import_array_record().ArrayRecordWriter(str(file), WRITER_OPTIONS)) as writer:
        for record in expected:
            writer.write(record.tobytes())
    paths = np.full(len(sizes), os.fsencode(file))
    checksums = np.array(list(map(compute_checksum, expected)))
    locations = locate_ranges(FileRanges(paths, *locate_records(sizes), checksums))
    buffer = np.empty(2**22, np.uint8)
    for location, record in zip(locations.table, expected, strict=True):
        np.testing.assert_array_equal(buffer[: fetch_record(location, buffer)], record)


def test_the_stored_checksum_equals_its_definition():
    data = bytes(range(200, 221))
    state = len(data)
    for word in [*struct.unpack("<2Q5B", data), 0]:
        state = (state ^ state >> 32 ^ word) * 0x9E3779B97F4A7C15 % 2**64
    assert compute_checksum(np.frombuffer(data, np.uint8)) == (state >> 33) + 1


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields | {"format_version": 2}, "format 2"),
        (lambda fields: [], "damaged"),
        (lambda fields: fields | {"random_signs": fields["random_signs"][::-1]}, "random matrix"),
        (lambda fields: fields | {"class_names": fields["class_names"][::-1]}, "other data"),
    ],
)
def test_a_changed_description_is_refused(photos, out, edit, message):
    prepared(photos, out, compression=Compression("ms", copies=1))
    file = out / DESCRIPTION_FILE
    file.write_text(json.dumps(edit(json.loads(file.read_text()))))
    with pytest.raises(UserError, match=message):
        open_dataset(str(out))


def test_compressed_copies_cannot_be_prepared_again(photos, out, tmp_path):
    shards = prepared(photos, out, compression=Compression(copies=1))
    with pytest.raises(DataError, match="original images"):
        prepare(shards, shards.prepared, tmp_path / "again")
