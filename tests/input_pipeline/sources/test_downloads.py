"""Replicas of data sets as people download them. The labels are right, or the cause is named."""

import json

import numpy as np
import pytest
from scipy.io import savemat

from input_pipeline.errors import DataError
from input_pipeline.sources.discover import open_dataset
from input_pipeline.sources.formats import tables

PETS = ("cat", "dog", "cat", "dog")


def four(pattern, labels=PETS):
    """Returns {path: label} for a pattern in which {0} is a number and {1} the label."""
    return {pattern.format(number, label): label for number, label in enumerate(labels, 1)}


def rows(header, pattern, labels=PETS):
    return "\n".join([header, *four(pattern, labels)]).lstrip()


def held_out(*examples):
    return {"all": {path: label for some in examples for path, label in some.items()}}


DIGITS = ("0", "1", "0", "1")
ONE_HOT = ("1,0", "0,1", "1,0", "0,1")
JSON_LINES = "\n".join(
    json.dumps({"file_name": file, "label": label}) for file, label in four("{0}.jpg").items()
)

# The expected examples of each split, the other images, and the tables.
LAYOUTS = {
    "dogs-vs-cats": (
        held_out(four("train/{1}.{0}.jpg")),
        four("test1/{0}.jpg"),
        {"sampleSubmission.csv": rows("id,label", "{0},0")},
    ),
    "dogs-vs-cats, unpacked twice": (
        held_out(four("train/train/{1}.{0}.jpg"), {"train/train/Copy of cat.1.jpg": "cat"}),
        four("test/test/{0}.jpg"),
        {},
    ),
    "dog-breed": (
        held_out(four("train/0a{0}f.jpg")),
        four("test/9b{0}.jpg"),
        {
            "labels.csv": rows("id,breed", "0a{0}f,{1}"),
            "sample_submission.csv": rows("id,cat,dog", "9b{0},0.5,0.5"),
        },
    ),
    "plant-pathology": (
        held_out(four("images/Train_{0}.jpg")),
        four("images/Test_{0}.jpg"),
        {
            "train.csv": rows("image_id,cat,dog", "Train_{0},{1}", ONE_HOT),
            "test.csv": rows("image_id", "Test_{0}"),
        },
    ),
    "APTOS": (
        held_out(four("train_images/c{0}.png", DIGITS)),
        four("test_images/d{0}.png"),
        {
            "train.csv": rows("id_code,diagnosis", "c{0},{1}", DIGITS),
            "test.csv": rows("id_code", "d{0}"),
        },
    ),
    "cassava, with a map of class names and a sample": (
        held_out(four("train_images/{0}.jpg", DIGITS)),
        four("test_images/9{0}.jpg"),
        {
            "train.csv": rows("image_id,label", "{0}.jpg,{1}", DIGITS),
            "label_num_to_disease_map.json": '{"0": "blight", "1": "streak"}',
            "sample.csv": rows("image_id,label", "9{0}.jpg,1"),
        },
    ),
    "labels in the names, in a wrapper": (held_out(four("pets/{1}.{0}.jpg")), {}, {}),
    "train and unlabelled": (held_out(four("train/{1}/{0}.jpg")), {"unlabeled/1.jpg"}, {}),
    "CIFAR, whose splits reuse the names": (
        held_out(four("train/{0}.png")),
        four("test/{0}.png"),
        {"trainLabels.csv": rows("id,label", "{0},{1}")},
    ),
    "ids without their zeros, after an index": (
        held_out(four("pictures/000{0}.jpg")),
        {},
        {"data.csv": ",photo,animal\n1,4,dog\n2,3,cat\n3,2,dog\n4,1,cat"},
    ),
    "whales": (held_out(four("train/{0}.jpg")), {}, {"train.csv": rows("Image,Id", "{0}.jpg,{1}")}),
    "HAM10000": (
        held_out(four("HAM_images_part_1/ISIC_1{0}.jpg"), four("HAM_images_part_2/ISIC_2{0}.jpg")),
        {},
        {
            "HAM_metadata.csv": rows(
                "lesion_id,image_id,dx,dx_type,sex", "a{0},ISIC_1{0},{1},histo,male"
            )
            + "\n"
            + rows("", "b{0},ISIC_2{0},{1},consensus,female"),
            "hmnist_8_8_L.csv": "pixel0000,pixel0001,label\n1,2,0\n3,4,1",
        },
    ),
    "folders of any name beside a table": (
        held_out(four("north/n{0}.jpg"), four("south/s{0}.jpg")),
        {},
        {"x.csv": rows("name,class", "n{0},{1}") + "\n" + rows("", "s{0},{1}")},
    ),
    "a table in each batch": (
        held_out(four("batch_1/{0}.jpg"), four("batch_2/{0}.jpg")),
        {},
        {f"batch_{n}/labels.csv": rows("file,label", "{0}.jpg,{1}") for n in (1, 2)},
    ),
    "class folders in each batch": (
        held_out(four("batch_1/{1}/{0}.jpg"), four("batch_2/{1}/{0}.jpg")),
        {},
        {},
    ),
    "labels in the names, in batches": (
        held_out(four("batch_1/{1}{0}.jpg"), four("batch_2/{1} ({0}).jpg")),
        {},
        {},
    ),
    "classes that end in images": (
        held_out(four("{1}/{0}.jpg", ("ai_images", "my images"))),
        {},
        {},
    ),
    "paths from another machine": (
        held_out(four("train/{0}.jpg")),
        {},
        {"meta/labels.csv": rows("path,label", "C:\\data\\train\\{0}.jpg,{1}")},
    ),
    "a map in JSON": (
        held_out(four("images/{0}.jpg")),
        {},
        {"labels.json": json.dumps(four("{0}.jpg"), indent=1)},
    ),
    "Hugging Face": (
        {"train": four("train/{0}.jpg"), "test": four("test/{0}.jpg")},
        {},
        {
            "train/metadata.csv": rows("file_name,label", "{0}.jpg,{1}"),
            "test/metadata.jsonl": JSON_LINES,
        },
    ),
    "one table for two split folders": (
        {"train": four("train/{0}.jpg"), "test": four("test/{0}.jpg")},
        {},
        {
            "metadata.csv": rows("file_name,label", "train/{0}.jpg,{1}")
            + "\n"
            + rows("", "test/{0}.jpg,{1}")
        },
    ),
    "a table for each split": (
        {"train": four("images/a{0}.jpg"), "validation": four("images/b{0}.jpg")},
        four("images/c{0}.jpg"),
        {
            "train.csv": rows("pic,kind", "a{0}.jpg,{1}"),
            "val.csv": rows("pic,kind", "b{0}.jpg,{1}"),
            "test.csv": rows("pic,kind", "c{0}.jpg,?"),
        },
    ),
    "Roboflow": (
        {"train": four("train/{0}_jpg.rf.a.jpg"), "validation": four("valid/{0}_jpg.rf.a.jpg")},
        {},
        {
            f"{split}/_classes.csv": rows("filename, cat, dog", "{0}_jpg.rf.a.jpg, {1}", ONE_HOT)
            for split in ("train", "valid")
        },
    ),
    "Caffe's lists": (
        {"train": four("data/a {0}.jpg", DIGITS), "validation": four("data/b{0}.jpg", DIGITS)},
        {},
        {
            "train.txt": rows("", "a {0}.jpg {1}", DIGITS),
            "val.txt": rows("", "b{0}.jpg {1}", DIGITS),
        },
    ),
    "Tiny ImageNet": (
        {
            "train": four("tiny/train/{1}/images/{1}_{0}.JPEG"),
            "validation": four("tiny/val/images/val_{0}.JPEG"),
        },
        four("tiny/test/images/test_{0}.JPEG"),
        {
            "tiny/val/val_annotations.txt": rows("", "val_{0}.JPEG\t{1}\t0\t32\t44\t62"),
            "tiny/train/cat/cat_boxes.txt": "cat_1.JPEG\t0\t10\t63\t58",
            "tiny/wnids.txt": "cat\ndog",
        },
    ),
    "CUB": (
        {"train": four("CUB/images/{1}/a{0}.jpg"), "test": {"CUB/images/dog/b.jpg": "dog"}},
        four("segmentations/{1}/a{0}.png"),
        {
            "CUB/images.txt": rows("", "{0} {1}/a{0}.jpg") + "\n5 dog/b.jpg",
            "CUB/image_class_labels.txt": "1 1\n2 2\n3 1\n4 2\n5 2",
            "CUB/train_test_split.txt": "1 1\n2 1\n3 1\n4 1\n5 0",
        },
    ),
    "Oxford Pets": (
        {"train": four("images/{1}_{0}.jpg"), "test": four("images/{1}_1{0}.jpg")},
        four("annotations/trimaps/{1}_{0}.png"),
        {
            "annotations/list.txt": "#Image CLASS-ID SPECIES\ncat_1 1 1 1\ndog_2 2 2 1",
            "annotations/trainval.txt": "cat_1 1 1 1\ndog_2 2 2 1\ncat_3 1 1 1\ndog_4 2 2 1",
            "annotations/test.txt": "cat_11 1 1 1\ndog_12 2 2 1\ncat_13 1 1 1\ndog_14 2 2 1",
        },
    ),
    "Food-101": (
        {"train": four("food/images/{1}/{0}.jpg"), "test": four("food/images/{1}/9{0}.jpg")},
        {},
        {
            "food/meta/train.txt": rows("", "{1}/{0}"),
            "food/meta/test.txt": rows("", "{1}/9{0}"),
            "food/meta/test.json": '{"cat": ["cat/91", "cat/93"], "dog": ["dog/92", "dog/94"]}',
            "food/meta/labels.txt": "Cat\nDog",
        },
    ),
    "Imagenette": (
        {"train": four("train/{1}/{0}.jpg"), "validation": four("val/{1}/{0}.jpg")},
        {},
        {
            "noisy.csv": "path,noisy_labels_0,noisy_labels_5,is_valid\ntrain/cat/1.jpg,cat,dog,0"
            "\ntrain/cat/3.jpg,cat,cat,0\nval/dog/2.jpg,dog,dog,1"
        },
    ),
    "class folders and a table of splits": (
        {"train": four("{1}/{0}.jpg"), "test": four("{1}/9{0}.jpg")},
        {},
        {"info.csv": rows("name,width,use", "{0},3,train") + "\n" + rows("", "9{0},5,test")},
    ),
    "class folders and tables of other things": (
        held_out(four("{1}/{0}.jpg")),
        {},
        {"history.csv": rows("epoch,loss", "{0},0.{0}"), "names.csv": "id,name\n1,a\n2,b"},
    ),
    "Intel's scenes": (
        {
            "train": four("seg_train/seg_train/{1}/{0}.jpg"),
            "test": four("seg_test/seg_test/{1}/{0}.jpg"),
        },
        four("seg_pred/seg_pred/{0}.jpg"),
        {},
    ),
    "splits named for the data set": (
        {"train": four("Pets_Training/{1}/{0}.jpg"), "test": four("pets test 2/{1}/{0}.jpg")},
        {},
        {},
    ),
    "test images in a dummy class": (
        held_out(four("train/{1}/{0}.jpg")),
        four("test/unknown/{0}.jpg"),
        {},
    ),
    "splits inside classes": (
        {"train": four("{1}/train/{0}.jpg"), "test": four("{1}/test/{0}.jpg")},
        {},
        {},
    ),
    "a wrapper and its front picture": (held_out(four("pets/{1}/{0}.jpg")), {"sample.png"}, {}),
    "classes that only sound like splits": (
        held_out(four("{1}/{0}.jpg", ("bullet train", "test tube", "a", "b")), {"c/1.jpg": "c"}),
        {},
        {},
    ),
    "classes sorted further": (
        held_out(four("{1}/{1} by day/{0}.jpg"), four("{1}/night/{0}.jpg")),
        {},
        {},
    ),
}


@pytest.fixture
def download(write_images):
    def write(images, tables):
        root = write_images(*images)
        for name, text in tables.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return root

    return write


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_labels_and_splits_are_right(download, contents, name):
    splits, others, tables = LAYOUTS[name]
    dataset = open_dataset(download([*others, *(p for s in splits.values() for p in s)], tables))
    assert dataset.has_own_splits == ("all" not in splits)
    assert {split: contents(dataset, split) for split in splits} == splits
    assert len(dataset.split("all")) == sum(map(len, splits.values()))


def test_lists_in_matlab_files(write_images, contents, tmp_path):
    dogs = write_images(*four("Images/{1}/{0}.jpg"), root=tmp_path / "dogs")
    for split, files in (("train", ["cat/1.jpg", "dog/2.jpg"]), ("test", ["cat/3.jpg"] * 2)):
        savemat(dogs / f"{split}_list.mat", {"file_list": np.array(files, object)})
    assert contents(open_dataset(dogs), "test") == {"Images/cat/3.jpg": "cat"}
    flowers = write_images(*four("jpg/image_0000{0}.jpg"), root=tmp_path / "flowers")
    savemat(flowers / "imagelabels.mat", {"labels": np.array([7, 7, 8, 8], np.uint8)})
    savemat(flowers / "setid.mat", {"trnid": [1, 3], "valid": [2, 2], "tstid": [4, 4]})
    assert contents(open_dataset(flowers), "test") == {"jpg/image_00004.jpg": "8"}


BATCHES = [*four("batch_1/a{0}.jpg"), *four("batch_2/b{0}.jpg")]
FLAT = four("train/{0}.jpg")
REFUSED = {
    "parts": (BATCHES, {}, r"batch_1, batch_2\) look like splits or parts.*label_column=folder"),
    "a workbook": (BATCHES, {"truth.xlsx": ""}, "truth.xlsx is not read.*CSV"),
    "no header": (BATCHES, {"labels.csv": rows("", "a{0},{1}")}, "needs a header row"),
    "other names": (BATCHES, {"x.csv": rows("id,kind", "z{0},{1}")}, "no labels for them in x.csv"),
    "Stanford Cars": ([*four("cars_train/{0}.jpg"), "cars_test/1.jpg"], {}, "have no labels"),
    "train beside anything": ([*four("train/{1}.{0}.jpg"), "extra/1.jpg"], {}, "could be a split"),
    "camera names": ([*four("train/IMG_{0}.jpg"), *four("train/DSC_{0}.jpg")], {}, "no labels"),
    "YOLO": (
        [*four("train/images/{0}.jpg"), *four("valid/images/{0}.jpg")],
        {"train/labels/1.txt": "1 0.5 0.5 0.1 0.1"},
        "no labels",
    ),
    "VOC": ([*four("JPEGImages/{0}.jpg"), "SegmentationClass/1.png"], {}, "JPEGImages"),
    "masks": (["a/images/1.png", "a/masks/1.png", "b/images/1.png"], {}, "a/masks"),
    "unlabelled": ([*four("{1}/{0}.jpg"), "unlabeled/1.jpg"], {}, "unlabeled looks like no class"),
    "nested again": ([*four("{1}/{0}.jpg"), *four("pets/{1}/{0}.jpg")], {}, "pets holds the other"),
    "PlantVillage": (
        [f"{kind}/{name}/1.jpg" for kind in ("color", "grayscale") for name in "ab"],
        {},
        "hold the same directories",
    ),
    "a lost image whose name a test image has": (
        [*list(FLAT)[:3], *four("test/{0}.jpg")],
        {"labels.csv": rows("id,label", "{0},{1}")},
        "row 5: there is no file '4'",
    ),
    "a name in two batches": (
        [*four("batch_1/{0}.jpg"), "batch_2/2.jpg"],
        {"labels.csv": rows("id,label", "{0},{1}")},
        "row 3: '2' could be any of batch_1/2.jpg, batch_2/2.jpg",
    ),
    "two versions of the labels": (
        FLAT,
        {"a.csv": rows("id,label", "{0},{1}"), "b.csv": rows("id,label", "{0},{1}", PETS[::-1])},
        "several label files",
    ),
    "two marks in a row": (
        FLAT,
        {"train.csv": rows("id,cat,dog", "{0},{1}", ("1,0", "0,1", "1,1", "0,1"))},
        r"row 4: it marks several labels \(cat, dog\)",
    ),
    "folders and an unknown column": (
        [*four("north/n{0}.jpg"), *four("south/s{0}.jpg")],
        {"x.csv": rows("name,animal", "n{0},{1}") + "\n" + rows("", "s{0},{1}")},
        "different classes.*label_column to one of 'animal'",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_with_its_cause(download, name):
    images, tables, message = REFUSED[name]
    with pytest.raises(DataError, match=message):
        open_dataset(download(images, tables))


def test_the_settings_settle_an_ambiguous_table(download, contents):
    table = rows("left,right,animal,site", "a{0},b{0},{1},x{0}")
    root = download(BATCHES, {"pairs.csv": table})
    with pytest.raises(DataError, match=r"'left', 'right'\. Set file_column"):
        open_dataset(root)
    with pytest.raises(DataError, match=r"'animal', 'site'\. Set label_column"):
        open_dataset(root, file_column="right")
    with pytest.raises(DataError, match="Did you mean animal"):
        open_dataset(root, file_column="right", label_column="animals")
    for data in (root, root / "pairs.csv"):
        dataset = open_dataset(data, file_column="right", label_column="Animal")
        assert contents(dataset) == four("batch_2/b{0}.jpg")


@pytest.fixture
def open_columns(download):
    """Opens a table of a file column and the given rows."""

    def open_rows(header, cells, **options):
        lines = [f"{number}.jpg,{cell}" for number, cell in enumerate(cells)]
        table = {"t.csv": "\n".join([f"file,{header}", *lines])}
        root = download([f"{number}.jpg" for number in range(len(cells))], table)
        return open_dataset(root / "t.csv", **options)

    return open_rows


@pytest.mark.parametrize(
    ("heading", "train", "other", "split"),
    [
        ("Usage", "Training", "PrivateTest", "test"),
        ("partition", "train", "dev", "validation"),
        ("is_valid", "False", "True", "validation"),
        ("is_training_image", "1", "0", "test"),
        ("in_training", "yes", "no", "test"),
        ("whatever", "TRAIN_SET", "holdout", "test"),
    ],
)
def test_a_split_column_is_known_by_its_values(
    open_columns, contents, heading, train, other, split
):
    dataset = open_columns(f"label,{heading}", [f"a,{train}", f"b,{train}", f"b,{other}"])
    assert contents(dataset, split) == {"2.jpg": "b"}
    assert len(dataset.split("train")) == 2


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("a,b", ["1,0", "0,1", "1.0,", "0,1", "0,#N/A"], "row 6: 'b' is '#N/A', not 0 or 1"),
        ("label", ["pug", "pug", "pug."], r"row 4: the label 'pug\.' is nearly"),
        ("label,partition", ["a,0", "b,2"], "row 3: the split is '2'.*'partition'"),
        ("label,use", ["a,train", "b,test", "b,tset"], "row 4: the split is 'tset'"),
        ("label,is_valid", ["a,1", "b,1", "b,0"], "true in most rows"),
        ("label,group", ["a,x", "b,#N/A"], "row 3: the group #N/A marks a missing"),
        ("label,patient_id", ["a,x", "a,?"], r"row 3: the group \? marks a missing"),
        *(
            ("label", ["rain", "night", f'"{cell}"'], "row 4: .* several labels")
            for cell in ("rain;night", "fog|hail", "rain,fog", "rain night", "['a', 'b']", "3 16")
        ),
        *(
            ("label", ["0", "1", "2", cell], "row 5: .* marks a missing value")
            for cell in ("?", "None", "-", "null", "-1", "unlabeled")
        ),
        ("price", ["9.99", "12.50", "9.99"], "row 2: the label 9.99 looks like a quantity"),
        ("label", ["$5", "$7"], "quantity"),
        ("target", ["120", "4500", "310", "990", "75"], "quantity"),
        ("age", [str(n % 30) for n in range(90)], "quantity"),
        ("title", [f"photo of {n}" for n in range(12)], "12 different values in 12 rows"),
    ],
)
def test_values_that_are_no_classes_are_refused(open_columns, header, cells, message):
    with pytest.raises(DataError, match=message):
        open_columns(header, cells)


@pytest.mark.parametrize(
    "classes",
    [
        ("mild", "none", "unknown"),
        ("-1", "1"),
        ("+", "-", "="),
        ("0.0", "1.0"),
        ("T-shirt/top", "hot dog", "tench, Tinca tinca"),
        ("green apple", "green pepper", "red apple", "red pepper"),
    ],
)
def test_odd_classes_stay_possible(open_columns, classes):
    assert open_columns("label", [f'"{name}"' for name in classes]).class_names == classes


def test_a_patients_images_are_held_out_together(open_columns, contents):
    dataset = open_columns("dx,patient_id", [f"{n % 2},p{n // 3}" for n in range(60)])
    train, held = ({int(f[:-4]) // 3 for f in contents(dataset, s)} for s in ("train", "val"))
    assert held
    assert not train & held


def test_version_1_took_everything_at_its_word(open_columns, write_images, tmp_path):
    dataset = open_columns("label,usage", ["a;b,train", "?,test"], as_version_1=True)
    assert (dataset.class_names, dataset.has_own_splits) == (("?", "a;b"), False)
    root = write_images(*four("train/{1}.{0}.jpg"), "test1/1.jpg", root=tmp_path / "kaggle")
    assert open_dataset(root, as_version_1=True).class_names == ("test1", "train")


def test_matching_stops_once_too_many_rows_are_ambiguous(write_images, monkeypatch):
    monkeypatch.setattr(tables, "_MAX_AMBIGUOUS_MATCHES", 3)
    root = write_images(*four("batch_1/{0}.jpg"), *four("batch_2/{0}.jpg"))
    (root / "labels.csv").write_text(rows("id,label", "{0},{1}"))
    with pytest.raises(DataError, match=r"row 3: '2' could be any of batch_1/2.jpg, \S+$"):
        open_dataset(root)
