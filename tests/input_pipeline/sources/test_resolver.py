"""Each rule for labels, splits and groups, over every format that has columns."""

import csv
import functools
import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from input_pipeline.errors import DataError
from input_pipeline.sources.discover import open_dataset
from input_pipeline.sources.formats.tfds import offline


@functools.cache
def encode_image(name):
    """Returns a black JPEG followed by `name`, as the `contents` fixture reads it."""
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue() + name.encode()


def write_files(root, rows):
    (root / "images").mkdir(parents=True, exist_ok=True)
    for name in rows:
        (root / f"images/{name}.jpg").write_bytes(encode_image(name))
    return [{"file": f"images/{name}.jpg"} | row for name, row in rows.items()]


def write_csv(root, splits):
    for split, rows in splits.items():
        rows = write_files(root, rows)
        with (root / f"{split}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)


def write_json_lines(root, splits):
    for split, rows in splits.items():
        lines = map(json.dumps, write_files(root, rows))
        (root / f"{split}.jsonl").write_text("\n".join(lines))


def make_arrow_table(rows):
    return pyarrow.Table.from_pylist(
        [
            {"image": {"bytes": encode_image(name), "path": f"{name}.jpg"}} | row
            for name, row in rows.items()
        ]
    )


def write_parquet(root, splits):
    for split, rows in splits.items():
        path = root / f"{split}-00000-of-00001.parquet"
        pyarrow.parquet.write_table(make_arrow_table(rows), path)


def write_arrow(root, splits):
    for split, rows in splits.items():
        (root / split).mkdir()
        table, path = make_arrow_table(rows), root / split / "data-00000-of-00001.arrow"
        with pyarrow.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)


def write_tar(root, splits):
    for split, rows in splits.items():
        with tarfile.open(root / f"{split}-0000.tar", "w") as archive:
            for name, row in rows.items():
                for suffix, data in (
                    ("jpg", encode_image(name)),
                    ("json", json.dumps(row).encode()),
                ):
                    member = tarfile.TarInfo(f"{name.replace('.', '_')}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


@offline()
def write_tfds(root, splits):
    tfds = pytest.importorskip("tensorflow_datasets")
    first = next(iter(splits["train"].values()))
    features = {
        key: tfds.features.Text() if isinstance(value, str) else tfds.features.Scalar(np.int64)
        for key, value in (first | {"file_name": ""}).items()
    }
    tfds.dataset_builders.store_as_tfds_dataset(
        name="toy",
        version="1.0.0",
        features=tfds.features.FeaturesDict(features | {"image": tfds.features.Image()}),
        split_datasets={
            split: [
                (name, row | {"image": encode_image(name), "file_name": f"{name}.jpg"})
                for name, row in rows.items()
            ]
            for split, rows in splits.items()
        },
        data_dir=root,
        file_format="tfrecord",
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )


@pytest.fixture(
    params=[write_csv, write_json_lines, write_parquet, write_arrow, write_tar, write_tfds]
)
def write(request, tmp_path):
    """Writes {split: {image name: columns}}, and returns `open_dataset` for the result."""

    def write_splits(**splits):
        (root := tmp_path / "data").mkdir()
        request.param(root, splits)
        return functools.partial(open_dataset, root)

    return write_splits


def make_rows(prefix, count=4, **columns):
    """Each column is a constant or a function of the row's index."""
    columns = {"label": lambda index: ("cat", "dog")[index % 2]} | columns
    return {
        f"{prefix}{index}": {key: x(index) if callable(x) else x for key, x in columns.items()}
        for index in range(count)
    }


@pytest.fixture
def list_splits(contents):
    """Returns the set of image names in each split."""
    return lambda dataset: {name: set(contents(dataset, name)) for name in dataset.splits}


def test_integer_labels_keep_their_values(write, contents):
    values = [1, 2, 3, 10, 11]
    rows = make_rows("a", 5, label=values.__getitem__)
    open_data = write(train=rows, test=make_rows("b", 1, label=10))
    dataset = open_data()
    assert sorted(dataset.split("train").labels) == values
    assert contents(dataset, "train") == {name: str(row["label"]) for name, row in rows.items()}
    if dataset.name != "toy":  # Version 2 read only the ClassLabel features of TFDS.
        assert open_data(version=2).class_names == ("1", "10", "11", "2", "3")


def test_differently_named_splits_stay_apart(write, list_splits):
    names = ("train", "train_noisy", "val", "test", "test_corrupted")
    splits = {name: make_rows(f"n{index}x") for index, name in enumerate(names)}
    expected = {name: set(rows) for name, rows in splits.items()}
    expected["validation"] = expected.pop("val")
    assert list_splits(write(**splits)()) == expected


def test_a_split_column_cannot_move_test_rows_into_training(write, list_splits):
    train, test = make_rows("a", split="train"), make_rows("b", split="train")
    open_data = write(train=train, test=test)
    with pytest.raises(DataError, match=r"'train' by the column 'split'.*'test' by.*split_column"):
        open_data()
    assert list_splits(open_data(split_column="none")) == {"train": {*train}, "test": {*test}}
    assert not open_data(split_column="split").has_own_splits


def test_a_split_column_divides_the_training_file(write, list_splits):
    train = make_rows("a", is_valid=lambda index: int(index == 3))
    dataset = write(train=train, test=make_rows("b", 2, is_valid=0))()
    expected = {"train": {"a0", "a1", "a2"}, "validation": {"a3"}, "test": {"b0", "b1"}}
    assert list_splits(dataset) == expected


def test_an_ambiguous_label_is_resolved_by_label_column(write):
    rows = {name: {"class": row["label"], "category": name} for name, row in make_rows("a").items()}
    open_data = write(train=rows)
    with pytest.raises(DataError, match=r"'c\w+', 'c\w+'\. Set label_column"):
        open_data()
    assert open_data(label_column="class").class_names == ("cat", "dog")


def test_a_class_that_train_lacks_is_refused(write):
    with pytest.raises(DataError, match="no images of 'bird'"):
        write(train=make_rows("a"), test=make_rows("b", label="bird"))()


def count_divided_groups(splits, size):
    train, held = ({int(name[1:]) // size for name in names} for names in splits.values())
    assert held
    return len(train & held)


@pytest.mark.parametrize(
    ("name", "get_value"),
    [
        ("StudyInstanceUID", lambda index: f"1.2.840.{index // 5}"),
        ("enclosure", lambda index: f"E{index // 5:03}"),
    ],
)
def test_a_group_column_is_found_by_its_name_or_values(write, list_splits, name, get_value):
    open_data = write(train=make_rows("a", 60, **{name: get_value}))
    assert count_divided_groups(list_splits(open_data()), 5) == 0
    assert count_divided_groups(list_splits(open_data(group_column="none")), 5) > 0


def test_attributes_are_not_groups_unless_requested(write, list_splits):
    attributes = {
        "age": lambda index: 20 + index // 5,
        "sex": lambda index: "FM"[index % 3 == 0],
        "label_code": lambda index: f"C{index % 2}",
        "set": lambda index: f"edition {index % 3}",
        "notes": "two\nlines, #N/A",
    }
    open_data = write(train=make_rows("a", 60, **attributes))
    assert list_splits(open_data()) == list_splits(open_data(group_column="none"))
    assert count_divided_groups(list_splits(open_data(group_column="age")), 5) == 0


def test_a_declared_group_cannot_be_in_two_splits(write):
    rows = make_rows("a", group="g", split=lambda index: "test" if index == 3 else "train")
    open_data = write(train=rows)
    with pytest.raises(DataError, match=r"the group 'g' is in .*group_column=none"):
        open_data()
    assert len(open_data(group_column="none").split("test")) == 1


def test_augmentations_of_one_source_are_held_out_together(write, list_splits):
    rows = {
        f"IMG_{index // 3}_jpg.rf.{index:032x}": {"label": "ab"[index // 3 % 2]}
        for index in range(60)
    }
    train, held = (
        {x.split(".")[0] for x in xs} for xs in list_splits(write(train=rows)()).values()
    )
    assert held
    assert not train & held


def test_the_coarser_of_nested_groups_decides_and_a_crossed_one_does_not(tmp_path, list_splits):
    columns = {"lesion_id": lambda i: i // 2, "case_id": lambda i: i // 6, "user": lambda i: i % 7}
    write_csv(tmp_path, {"labels": make_rows("a", 120, **columns)})
    assert count_divided_groups(list_splits(open_dataset(tmp_path)), 6) == 0


def test_a_stored_hold_out_is_not_regrouped_by_a_newly_recognised_column(tmp_path, list_splits):
    write_csv(tmp_path, {"labels": make_rows("a", 60, case_id=lambda index: index // 5)})
    expected = open_dataset(tmp_path, group_column="none")
    actual = open_dataset(tmp_path, version=2, held_out=expected.held_out)
    assert list_splits(actual) == list_splits(expected)


def test_a_table_gives_groups_to_class_directories(write_images, list_splits):
    paths = [f"train/{'ab'[index % 2]}/{index}.jpg" for index in range(60)]
    root = write_images(*paths)
    rows = (f"{path},P{index // 6}" for index, path in enumerate(paths))
    (root / "info.csv").write_text("\n".join(["file,participant", *rows]))
    train, held = (
        {paths.index(x) // 6 for x in xs} for xs in list_splits(open_dataset(root)).values()
    )
    assert held
    assert not train & held


def test_label_column_folder_overrides_a_table_that_still_gives_splits(write_images, contents):
    root = write_images("a/1.jpg", "a/2.jpg", "b/3.jpg")
    (root / "t.csv").write_text("file,label,use\n1.jpg,b,train\n2.jpg,b,hard\n3.jpg,a,train")
    dataset = open_dataset(root, label_column="folder", split_column="use")
    assert contents(dataset, "hard") == {"a/2.jpg": "a"}


def test_a_table_cannot_contradict_split_directories(write_images, list_splits):
    root = write_images("train/a/1.jpg", "train/b/2.jpg", "test/a/3.jpg", "test/b/4.jpg")
    (root / "info.csv").write_text("file,split\n1.jpg,train\n2.jpg,train\n3.jpg,train\n4.jpg,test")
    with pytest.raises(DataError, match=r"3\.jpg is in 'train' by the column .*'test' by its path"):
        open_dataset(root)
    assert list_splits(open_dataset(root, split_column="split"))["test"] == {"test/b/4.jpg"}
    for options in ({"split_column": "none"}, {"version": 2}):
        assert len(open_dataset(root, **options).split("test")) == 2


def test_overlapping_lists_are_refused(write_images):
    root = write_images("a/1.jpg", "a/2.jpg", "b/3.jpg", "b/4.jpg")
    (root / "train.txt").write_text("a/1.jpg\na/2.jpg\nb/3.jpg")
    (root / "test.txt").write_text("a/2.jpg\nb/4.jpg")
    with pytest.raises(DataError, match=r"2\.jpg is in 'test' .* in 'train' .*split_column=folder"):
        open_dataset(root)
    assert not open_dataset(root, split_column="folder").has_own_splits


def test_a_split_column_may_repeat_the_name_of_a_shard(tmp_path, list_splits):
    splits = {name: make_rows(name, split=name) for name in ("train", "test", "extra")}
    write_tar(tmp_path, splits)
    assert list_splits(open_dataset(tmp_path)) == {name: {*rows} for name, rows in splits.items()}


def test_a_table_for_each_patient_still_gives_groups(tmp_path, list_splits):
    rows = list(make_rows("a", 60, patient_id=lambda index: f"P{index // 5}").items())
    write_csv(tmp_path, {f"p{start}": dict(rows[start : start + 5]) for start in range(0, 60, 5)})
    for version in (2, 3):
        assert count_divided_groups(list_splits(open_dataset(tmp_path, version=version)), 5) == 0


def test_patients_outrank_an_earlier_column_that_crosses_them(write, list_splits, caplog):
    columns = {"session_id": lambda index: index % 7, "patient_id": lambda index: index // 5}
    assert count_divided_groups(list_splits(write(train=make_rows("a", 60, **columns))()), 5) == 0
    assert "the groups by 'sessionid' cross those by 'patientid'" in caplog.text


def test_conflicting_groups_cannot_refuse_data_with_its_own_splits(write_images):
    root = write_images("train/a/1.jpg", "train/b/2.jpg", "test/a/3.jpg")
    (root / "info.csv").write_text("file,case_id\n1.jpg,7\n1.jpg,8\n2.jpg,9\n3.jpg,6")
    assert len(open_dataset(root).split("train")) == 2


def test_version_2_let_a_split_column_replace_the_splits_of_files(write, list_splits, request):
    if request.node.callspec.params["write"] in (write_arrow, write_tfds):
        pytest.skip("Version 2 read no columns of this format.")
    train = make_rows("a", is_valid=lambda index: int(index == 3))
    dataset = write(train=train, test=make_rows("b", 2, is_valid=0))(version=2)
    assert list_splits(dataset) == {"train": {"a0", "a1", "a2", "b0", "b1"}, "validation": {"a3"}}


def test_version_2_left_out_shards_of_no_standard_split(tmp_path, list_splits):
    splits = {name: make_rows(name, split="train") for name in ("train", "extra")}
    write_tar(tmp_path, splits | {"val": make_rows("val", split="val")})
    assert list_splits(open_dataset(tmp_path, version=2))["train"] == {*splits["train"]}


def test_version_2_allowed_a_group_in_two_split_directories(write_images):
    root = write_images("train/1.jpg", "train/2.jpg", "test/3.jpg")
    (root / "labels.csv").write_text("file,label,group\n1.jpg,a,g\n2.jpg,b,h\n3.jpg,a,g")
    assert len(open_dataset(root, version=2).split("test")) == 1


def test_version_1_left_out_directories_of_no_standard_split(write_images):
    root = write_images(*(f"{name}/a/1.jpg" for name in ("train", "test", "test_hard")))
    assert len(open_dataset(root, version=1).split("test")) == 1


def test_the_directory_of_a_table_names_the_split_of_images_elsewhere(write_images, list_splits):
    root = write_images(*(f"images/{name}.jpg" for name in "abcd"))
    for split, rows in (("train", "a.jpg,x\nb.jpg,y"), ("test", "c.jpg,x\nd.jpg,y")):
        (root / split).mkdir()
        (root / split / "metadata.csv").write_text(f"file,label\n{rows}")
    assert list_splits(open_dataset(root))["test"] == {"images/c.jpg", "images/d.jpg"}
    assert not open_dataset(root, version=2).has_own_splits


def test_a_class_name_that_ends_like_an_augmentation_is_not_one_source(tmp_path, contents):
    rows = make_rows("black_rot_", 40, label="sick") | make_rows("leaf_", 40, label="healthy")
    write_csv(tmp_path, {"labels": rows})
    assert 2 <= list(contents(open_dataset(tmp_path), "val").values()).count("sick") <= 16
