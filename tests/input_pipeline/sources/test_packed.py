"""Hugging Face's Parquet files and WebDataset's tars."""

import io
import json
import os
import pickle
import shutil
import tarfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from input_pipeline.errors import DataError
from input_pipeline.sources.discover import open_dataset
from input_pipeline.support.cache import cache_directory


def picture(seed):
    """Large and small, and hard or easy to compress, so that some span Snappy's blocks."""
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 256, (8 + 50 * (seed % 5), 160, 3), np.uint8)
    pixels[: len(pixels) // 2] //= 128
    Image.fromarray(pixels).save(file := io.BytesIO(), ("JPEG", "BMP", "PNG")[seed % 3])
    return file.getvalue()


IMAGES = [picture(seed) for seed in range(24)]
LABELS = [number % 3 for number in range(24)]
NAMES = ["zebra", "ant", "tench, Tinca tinca"]


def examples(dataset, name):
    split = pickle.loads(pickle.dumps(dataset)).split(name)
    return [(data, dataset.class_names[label]) for data, label in map(split.get, range(len(split)))]


def write_parquet(file, images, columns, names=NAMES, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    features = {key: {"names": names, "_type": "ClassLabel"} for key in columns if names}
    info = {"info": {"features": {"image": {"_type": "Image"}, **features}}}
    cells = [{"bytes": image, "path": "x.jpg"} for image in images]
    table = pyarrow.table({"image": cells, **columns}, metadata={"huggingface": json.dumps(info)})
    pyarrow.parquet.write_table(table, file, **options)
    return file


@pytest.mark.parametrize(
    ("options", "in_place"),
    [
        ({"row_group_size": 10}, True),
        ({"write_batch_size": 2, "dictionary_pagesize_limit": 1, "data_page_size": 1}, True),
        ({"use_dictionary": False, "write_page_checksum": True, "write_page_index": True}, True),
        ({"use_dictionary": False, "data_page_version": "1.0"}, True),
        ({"compression": "none", "use_dictionary": False, "data_page_version": "2.0"}, True),
        ({"compression": "zstd"}, False),
        ({"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}}, False),
    ],
)
def test_parquet_gives_back_each_image_and_its_class(tmp_path, options, in_place):
    images, labels = [*IMAGES, IMAGES[1], None], [*LABELS, 0, 1]
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", images[:5], {"label": labels[:5]})
    file = tmp_path / "data/train-00001-of-00002.parquet"
    write_parquet(file, [*images[5:], images[9]], {"label": [*labels[5:], 0]}, **options)
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", IMAGES[:1], {"label": [2]})
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", IMAGES[:1], {"label": [-1]})
    for _ in range(2):  # The second time from the cache.
        dataset = open_dataset(tmp_path)
        assert (list(dataset.splits), list(dataset.class_names)) == (["train", "validation"], NAMES)
        pairs = zip([*images, images[9]], [*labels, 0], strict=True)
        assert examples(dataset, "train") == [(data or b"", NAMES[label]) for data, label in pairs]
    assert dataset.copies_in_training("validation") == 1
    assert cache_directory("unpacked").exists() != in_place


def test_a_hold_out_does_not_depend_on_the_shards(tmp_path):
    whole = write_parquet(tmp_path / "whole.parquet", IMAGES, {"kind": list("abc" * 8)}, None)
    for part in range(3):
        write_tar(tmp_path / f"tars/{part}.tar", IMAGES[part::3], cls=[str(part)] * 8)
    held = [dict(examples(open_dataset(data), "val")) for data in (whole, tmp_path / "tars")]
    assert held[0].keys() == held[1].keys()
    assert held[0] == {image: "abc"[IMAGES.index(image) % 3] for image in held[1]}


def test_parquet_that_is_unclear_or_damaged_is_refused(tmp_path):
    file = write_parquet(
        tmp_path / "a/train.parquet", IMAGES, {"fine": LABELS, "coarse": [0, 1] * 12}
    )
    with pytest.raises(DataError, match=r"'fine', 'coarse'\. Set label_column"):
        open_dataset(tmp_path)
    assert examples(open_dataset(tmp_path, label_column="coarse"), "all")[0][1] in NAMES[:2]
    write_parquet(tmp_path / "b/train.parquet", IMAGES, {"label": [7] * 24})
    with pytest.raises(DataError, match=r"several data sets.*a, b"):
        open_dataset(tmp_path)
    with pytest.raises(DataError, match="7 is not among the 3 classes"):
        open_dataset(tmp_path / "b")
    write_parquet(tmp_path / "b/train.parquet", IMAGES, {"label": [[0, 1]] * 24}, None)
    with pytest.raises(DataError, match="several labels"):
        open_dataset(tmp_path / "b")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(DataError, match=r"train\.parquet is not a whole"):
        open_dataset(file)


def write_tar(file, images, **columns):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w") as archive:
        for number, image in enumerate(images):
            parts = {suffix: cells[number].encode() for suffix, cells in columns.items()}
            for suffix, data in sorted({"jpg": image, **parts}.items()):
                member = tarfile.TarInfo(f"./{'long' * 30}/{number:03}.{suffix}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file


@pytest.mark.parametrize("layout", ["pets-{}-0000.tar", "{}/0.tar"])
def test_webdataset_gives_back_each_image_and_its_class(tmp_path, layout):
    notes = [json.dumps({"label": "abc"[label], "width": 3}) for label in LABELS]
    for split in ("train", "val"):
        write_tar(
            tmp_path / layout.format(split), IMAGES, cls=[f"{n}\n" for n in LABELS], json=notes
        )
    for names, column in (("012", None), ("abc", "label"), (NAMES, None)):
        if names is NAMES:
            (tmp_path / "classnames.txt").write_text("\n".join(NAMES))
        dataset = open_dataset(tmp_path, label_column=column)
        assert examples(dataset, "val") == [(IMAGES[i], names[LABELS[i]]) for i in range(24)]
    assert dataset.copies_in_training("validation") == 24


def test_tars_that_are_no_whole_shards_are_refused(tmp_path):
    file = write_tar(tmp_path / "0.tar", IMAGES, cls=list("01" * 12))
    with tarfile.open(file) as archive:
        boundary = archive.getmembers()[10].offset
    for size in (boundary, boundary - 1000):
        file.write_bytes(file.read_bytes()[:size])
        with pytest.raises(DataError, match=r"0\.tar is damaged, cut short"):
            open_dataset(tmp_path)
    with pytest.raises(DataError, match="Unpack"):
        open_dataset(write_tar(file, IMAGES))
    with pytest.raises(DataError, match="'txt' has 24 different values"):
        open_dataset(write_tar(file, IMAGES, txt=[f"photo {n}" for n in range(24)]))


def read_located(split):
    ranges = zip(*split.locate(np.arange(len(split)))[:3], strict=True)
    return [Path(os.fsdecode(path)).read_bytes()[at : at + size] for path, at, size in ranges]


def test_the_output_of_the_datasets_library_is_read_in_place(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    columns = {"image": [{"bytes": image, "path": None} for image in IMAGES], "label": LABELS}
    split = datasets.Dataset.from_dict(columns, features)
    splits = datasets.DatasetDict(train=split, test=split, extra=split)
    splits.save_to_disk(tmp_path, num_shards=dict.fromkeys(splits, 2))
    dataset = open_dataset(tmp_path)
    assert list(dataset.splits) == ["train", "test", "extra"]
    assert examples(dataset, "extra") == [(IMAGES[i], NAMES[LABELS[i]]) for i in range(24)]
    assert read_located(dataset.split("test")) == IMAGES


def test_compressed_arrow_is_unpacked_again_if_the_cache_loses_it(tmp_path):
    table = pyarrow.table({"image": IMAGES, "label": LABELS})
    options = pyarrow.ipc.IpcWriteOptions(compression="zstd")
    with pyarrow.ipc.new_file(tmp_path / "test.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    for _ in range(2):
        assert read_located(open_dataset(tmp_path).split("test")) == IMAGES
        shutil.rmtree(cache_directory("unpacked"))


def test_unused_parquet_columns_do_not_matter(tmp_path):
    features = {"camera": {"names": ["canon", "nikon"]}, "tags": [{"dtype": "string"}]}
    columns = {
        "image": IMAGES[:4],
        "label": ["cat", "dog"] * 2,
        "camera": [0, 0, 1, 1],
        "tags": [["a", "b"]] * 4,
        "taken": pyarrow.array([2**63 - 1] * 4, pyarrow.timestamp("ns")),
        "expires": pyarrow.array([2**30] * 4, pyarrow.date32()),
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table(columns, metadata=metadata)
    pyarrow.parquet.write_table(table, tmp_path / "test.parquet", compression="none")
    assert open_dataset(tmp_path).class_names == ("cat", "dog")
    assert read_located(open_dataset(tmp_path).split("test")) == IMAGES[:4]
    assert open_dataset(tmp_path, version=2).class_names == ("canon", "nikon")


def test_parquet_metadata_is_parsed_once_for_any_number_of_row_groups(tmp_path, monkeypatch):
    write_parquet(tmp_path / "test.parquet", IMAGES, {"label": LABELS}, row_group_size=1)
    open_file = mock.Mock(wraps=pyarrow.parquet.ParquetFile)
    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", open_file)
    assert len(open_dataset(tmp_path).split("test")) == 24
    assert open_file.call_count == 1


def test_the_output_of_the_webdataset_library_is_read_in_place(tmp_path):
    webdataset = pytest.importorskip("webdataset")
    (tmp_path / "classnames.txt").write_text("of\nother\ndata")
    (root := tmp_path / "data").mkdir()
    with (root / "val-0.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
        for index, image in enumerate(IMAGES):
            parts = {"input.jpg": image, "output.cls": index % 12, "json": b"{", "txt": b"\xff"}
            writer.write({"__key__": f"{index:04}"} | parts)
    write_tar(root / "test-0.tar", IMAGES[:2])
    dataset = open_dataset(root)
    assert (list(dataset.splits), dataset.class_names[:2]) == (["validation"], ("0", "1"))
    assert dataset.split("val").labels.tolist() == [*range(12)] * 2
    assert read_located(dataset.split("val")) == IMAGES


def test_zeros_in_a_tar_never_hide_examples(tmp_path):
    file = write_tar(tmp_path / "test.tar", IMAGES, cls=list("01" * 12))
    data = file.read_bytes()
    file.write_bytes(data * 2)
    assert read_located(open_dataset(tmp_path).split("test")) == IMAGES * 2
    file.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(DataError, match=r"test\.tar .* unfinished download"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "message"), [("test-{}-of-8.tar", "3 of the 8"), ("test-{}.tar", "3 of the 6")]
)
def test_missing_shards_are_reported(tmp_path, caplog, pattern, message):
    for number in (0, 1, 5):
        write_tar(tmp_path / pattern.format(number), IMAGES[:2], cls="01")
    assert len(open_dataset(tmp_path).split("test")) == 6
    assert message in caplog.text


def test_a_shard_replaced_by_one_of_equal_size_and_mtime_is_indexed_again(tmp_path):
    for labels in ("01", "10"):
        os.utime(write_tar(tmp_path / "test.tar", IMAGES[:2], cls=labels), (0, 0))
        assert open_dataset(tmp_path).split("test").labels.tolist() == list(map(int, labels))
        time.sleep(0.02)  # Longer than a tick of the file system's clock.


def test_a_directory_of_shards_that_is_a_split_takes_the_classes_of_its_siblings(tmp_path):
    write_tar(tmp_path / "train/0.tar", IMAGES[:3], cls=["ant", "bee", "cat"])
    write_tar(tmp_path / "val/0.tar", IMAGES[:2], cls=["bee", "cat"])
    assert sorted(open_dataset(tmp_path / "val").split("all").labels) == [1, 2]


@pytest.mark.parametrize(
    ("tar_format", "directory"),
    [
        (tarfile.USTAR_FORMAT, "é" * 60),
        (tarfile.GNU_FORMAT, "é" * 200),
        (tarfile.PAX_FORMAT, "é" * 200),
    ],
    ids=["ustar", "gnu", "pax"],
)
def test_every_tar_format_is_read_with_long_names_and_hard_links(tmp_path, tar_format, directory):
    target = "0.jpg" if tar_format == tarfile.USTAR_FORMAT else f"{directory}/0.jpg"
    files = {target: IMAGES[0], target.replace("jpg", "cls"): b"0", "a/1.cls": b"1"}
    files |= {f"{directory}/1.jpg": IMAGES[1], f"{directory}/1.cls": b"2"}
    options = {"format": tar_format, "pax_headers": {"comment": "global"}}
    with tarfile.open(tmp_path / "test.tar", "w", **options) as archive:
        archive.add(tmp_path, "a", recursive=False)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1.5
            archive.addfile(member, io.BytesIO(data))
        link = tarfile.TarInfo("a/1.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, target
        archive.addfile(link)
    expected = [(IMAGES[0], "0"), (IMAGES[0], "1"), (IMAGES[1], "2")]
    assert examples(open_dataset(tmp_path), "test") == expected


def test_a_damaged_tar_header_is_an_error(tmp_path):
    file = write_tar(tmp_path / "test.tar", IMAGES[:4], cls="0101")
    with tarfile.open(file) as archive:
        offset = archive.getmembers()[4].offset
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
    with pytest.raises(DataError, match=rf"test\.tar is damaged.*header at byte {offset}"):
        open_dataset(tmp_path)


def test_a_tar_example_without_an_image_is_reported(tmp_path, caplog):
    file = write_tar(tmp_path / "test.tar", IMAGES[:2], json=['{"label": "a"}', '{"label": "b"}'])
    with tarfile.open(file, "a") as archive:
        member = tarfile.TarInfo("lost.json")
        member.size = len(data := b'{"label": "a"}')
        archive.addfile(member, io.BytesIO(data))
    for _ in range(2):  # The second time from the cache.
        caplog.clear()
        assert len(open_dataset(tmp_path).split("test")) == 2
        assert "left out keys with no image: lost" in caplog.text


def test_a_split_of_shards_with_one_integer_label_keeps_its_index(tmp_path):
    write_tar(tmp_path / "train/0.tar", IMAGES[:4], cls="0123")
    write_tar(tmp_path / "val/0.tar", IMAGES[:2], cls="33")
    assert open_dataset(tmp_path / "val").split("all").labels.tolist() == [3, 3]


@pytest.mark.parametrize("size", [-512, 1 << 70])
def test_an_impossible_size_in_a_tar_header_is_an_error(tmp_path, size):
    member = tarfile.TarInfo("0.jpg")
    member.pax_headers = {"size": str(size)}
    (tmp_path / "test.tar").write_bytes(member.tobuf(tarfile.PAX_FORMAT) + bytes(1024))
    with pytest.raises(DataError, match=f"gives the size {size}"):
        open_dataset(tmp_path)
