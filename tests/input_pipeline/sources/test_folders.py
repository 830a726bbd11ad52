import io
import os
import pickle
import shutil
import sys

import numpy as np
import pytest

from input_pipeline.errors import DataError, ImageError
from input_pipeline.sources import index_cache, listing
from input_pipeline.sources.discover import open_dataset
from input_pipeline.support.cache import cache_directory
from input_pipeline.support.limits import MAX_FILE_BYTES


@pytest.mark.parametrize("name", ["val", "Validation", "valid"])
def test_splits_share_one_numbering_of_classes(write_images, contents, name):
    root = write_images("train/ant/1.jpg", "train/bee/2.jpg", f"{name}/bee/3.jpg", "test/ant/4.jpg")
    dataset = open_dataset(root)
    assert dataset.has_own_splits
    assert dataset.evaluation_split == "validation"
    assert contents(dataset, "train") == {"train/ant/1.jpg": "ant", "train/bee/2.jpg": "bee"}
    assert contents(dataset, "val") == {f"{name}/bee/3.jpg": "bee"}
    assert contents(dataset, "test") == {"test/ant/4.jpg": "ant"}
    assert len(dataset.split("all")) == 4


def test_odd_names_are_ordinary_and_clutter_is_passed_over(write_images, contents):
    kept = ["a b/UP.JPG", "a b/deep/er.jpeg", "é/猫 1.png", "é/bare", "é/odd.dat", "é/\udcff.jpg"]
    hidden = ["é/.x.jpg", "é/._猫.png", ".git/x.jpg", "__MACOSX/é/x.jpg", "é/Thumbs.db"]
    root = write_images(*kept, *hidden)
    (root / "é/notes.txt").write_text("BMW and P1 are not images")
    (root / "empty").mkdir()
    os.mkfifo(root / "é/pipe.jpg")
    assert contents(open_dataset(root)) == {path: path.split("/")[0] for path in kept}


def test_damaged_files_stay_in_for_the_loader_to_report(write_images):
    root = write_images("train/a/good.jpg", "val/a/good.jpg")
    (root / "val/a/1 empty.jpg").touch()
    (root / "val/a/2 link.jpg").symlink_to("nowhere")
    with (root / "val/a/3 huge.jpg").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    split = open_dataset(root).split("val")
    assert split.get(0) == (b"", 0)
    with pytest.raises(ImageError, match=r"2 link\.jpg.*does not exist"):
        split.get(1)
    with pytest.raises(ImageError, match=r"3 huge\.jpg.*limit"):
        split.get(2)


def test_links_are_followed_but_not_in_circles(write_images, contents):
    root = write_images("data/a/1.jpg", "elsewhere/b/2.jpg", "elsewhere/3.jpg") / "data"
    (root / "b").symlink_to("../elsewhere/b")
    (root / "a/3.jpg").symlink_to("../../elsewhere/3.jpg")
    for name, target in {"here": ".", "up": "..", "above": "../..", "knot": "knot"}.items():
        (root / "a" / name).symlink_to(target)
    expected = {"data/a/1.jpg": "a", "elsewhere/3.jpg": "a", "elsewhere/b/2.jpg": "b"}
    assert contents(open_dataset(root)) == expected


def test_train_can_be_a_vehicle(write_images):
    assert open_dataset(write_images("train/1.jpg", "bus/2.jpg")).class_names == ("bus", "train")


def test_an_archives_outer_folder_and_side_files_change_nothing(write_images, contents):
    root = write_images("x/train/a/1.jpg", "x/train/b/2.jpg", "x/val/a/3.jpg")
    (root / "x/noisy.csv").write_text("path,noisy_labels_0,is_valid\ntrain/a/1.jpg,b,False\n")
    assert contents(open_dataset(root), "val") == {"x/val/a/3.jpg": "a"}


def test_an_unlabelled_test_folder_is_reported_and_left_out(write_images, caplog):
    dataset = open_dataset(write_images("train/a/1.jpg", "val/a/2.jpg", "test/3.jpg"))
    assert list(dataset.splits) == ["train", "validation"]
    assert "test" in caplog.text


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "no images"),
        (["1.jpg"], "no labels"),
        (["train/1.jpg", "test/2.jpg"], "no labels"),
        (["train/a/1.jpg", "val/2.jpg"], "val have no labels"),
        (["train/cat/1.jpg", "val/Cat/2.jpg"], "no images of 'Cat'"),
        (["train/steam/1.jpg", "bus/2.jpg"], "could be a split"),
    ],
)
def test_unclear_layouts_are_refused(write_images, paths, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_images(*paths))


def test_a_data_set_is_the_same_wherever_it_lies(write_images, contents, tmp_path):
    paths = [f"{name}/{index}.jpg" for name in "ab" for index in range(20)]
    first = open_dataset(write_images(*paths, root=tmp_path / "first"))
    moved = shutil.copytree(tmp_path / "first", tmp_path / "moved")
    assert open_dataset(moved).fingerprint == first.fingerprint
    assert contents(pickle.loads(pickle.dumps(first)), "val") == contents(
        open_dataset(moved), "val"
    )
    (moved / "a/0.jpg").rename(moved / "b/new.jpg")
    assert open_dataset(moved).fingerprint != first.fingerprint


@pytest.fixture
def scans(monkeypatch):
    """Makes every listing worth caching, and records the folders that are really read."""
    monkeypatch.setattr(listing, "MIN_FILES_TO_CACHE", 0)
    monkeypatch.setattr(listing, "_devices_without_directory_times", frozenset)
    scanned, scan = [], listing._scan
    monkeypatch.setattr(listing, "_scan", lambda *args: scanned.append(args[0]) or scan(*args))
    return scanned


def test_a_cached_listing_rereads_just_the_changed_folders(write_images, scans, monkeypatch):
    monkeypatch.setattr(listing, "_SETTLING_SECONDS", -1)
    root = write_images("a/1.jpg", "b/deep/2.jpg", "c/3.jpg", "c/4.jpg")
    for folder in (root / "b/deep", root / "c"):
        os.utime(folder, (0, 0))
    first = listing.list_images(root)
    scans.clear()
    assert listing.list_images(root) == first
    assert not scans

    write_images("b/deep/5.jpg")
    (root / "c/3.jpg").unlink()
    expected = {b"a/": [b"1.jpg"], b"b/deep/": [b"2.jpg", b"5.jpg"], b"c/": [b"4.jpg"]}
    assert listing.list_images(root) == expected
    assert len(scans) == 2


def test_a_folder_that_has_just_changed_is_never_taken_from_the_cache(
    write_images, scans, monkeypatch
):
    monkeypatch.setattr(listing, "_SETTLING_SECONDS", 3600)
    root = write_images("a/1.jpg")
    listing.list_images(root)
    listing.list_images(root)
    assert len(scans) == 4


def test_a_damaged_cache_is_rebuilt(write_images, scans):
    root = write_images("a/1.jpg")
    listing.list_images(root)
    [cached] = cache_directory("directories").iterdir()
    cached.write_bytes(cached.read_bytes()[:50])
    assert listing.list_images(root) == {b"a/": [b"1.jpg"]}


def test_real_imagenet_with_only_some_classes_in_validation(shared_data):
    dataset = open_dataset(shared_data / "imagenet")
    split = dataset.split("val")
    assert (len(dataset.class_names), len(split), len(np.unique(split.labels))) == (1000, 500, 387)
    assert all(f"/{dataset.class_names[split.labels[i]]}/" in split.name(i) for i in range(500))


def test_decorated_split_names_are_splits(write_images):
    root = write_images(*(f"{s}_set/{c}/1.jpg" for s in ("training", "test") for c in "ab"))
    dataset = open_dataset(root)
    assert (dataset.class_names, list(dataset.splits)) == (("a", "b"), ["train", "test"])


def test_a_csv_that_disagrees_with_the_folders_is_not_overruled(write_images):
    root = write_images("cats/1.jpg", "cats/2.jpg", "dog/3.jpg")
    rows = "file,label\ncats/1.jpg,cat\ncats/2.jpg,{}\ndog/3.jpg,dog\n"
    (root / "labels.csv").write_text(rows.format("cat"))
    assert open_dataset(root).class_names == ("cats", "dog")
    (root / "labels.csv").write_text(rows.format("dog"))
    with pytest.raises(DataError, match="give different classes"):
        open_dataset(root)
    assert open_dataset(root, label_column="label").class_names == ("cat", "dog")
    assert open_dataset(root, label_column="folder").class_names == ("cats", "dog")


def test_the_hold_out_does_not_depend_on_how_accents_are_encoded(write_images, tmp_path):
    composed, decomposed = (
        open_dataset(write_images(*(f"{name}/{i}.jpg" for i in range(40)), root=tmp_path / folder))
        for folder, name in (("nfc", "caf\u00e9"), ("nfd", "cafe\u0301"))
    )
    assert composed.fingerprint == decomposed.fingerprint


@pytest.mark.parametrize(
    ("label", "message"),
    [("1.0", "nearly '1'"), ("#N/A", "the error #N/A"), ("NaN", "missing value")],
)
def test_a_spreadsheets_slips_do_not_become_classes(label, message, write_images):
    root = write_images("1.jpg", "2.jpg", "3.jpg")
    (root / "labels.csv").write_text(f"file,label\n1.jpg,1\n2.jpg,1\n3.jpg,{label}\n")
    with pytest.raises(DataError, match=message):
        open_dataset(root / "labels.csv")


def test_differently_named_split_directories_stay_apart(write_images, contents):
    names = ("train", "val", "val_hard", "test", "extra")
    dataset = open_dataset(write_images(*(f"{name}/{c}/1.jpg" for name in names for c in "ab")))
    assert list(dataset.splits) == ["train", "validation", "test", "extra", "val_hard"]
    assert all(list(contents(dataset, x)) == [f"{x}/a/1.jpg", f"{x}/b/1.jpg"] for x in names)


def test_a_split_directory_takes_its_class_numbers_from_its_siblings(write_images):
    root = write_images(
        *("train/ant/1.jpg", "train/bee/2.jpg", "val/bee/3.jpg", "test/unknown/4.jpg"),
        *("other/bee/5.jpg", "other/ape/6.jpg"),
    )
    (root / "train/abandoned").mkdir()
    for name in ("train", "val"):
        assert open_dataset(root / name).class_names == ("ant", "bee")
    assert open_dataset(root / "other").class_names == ("ape", "bee")


def test_directories_numbered_from_zero_keep_their_numbers(write_images):
    root = write_images(*(f"test/{number}/1.jpg" for number in range(12)))
    assert open_dataset(root).class_names == tuple(map(str, range(12)))


def test_our_outputs_and_raw_files_are_never_data(write_images, contents, caplog):
    outputs = ("runs/a/curves.png", "tables/bars.png", "cat/confusion.png", "dog/2.NEF")
    root = write_images("cat/1.jpg", "dog/2.jpg", *outputs)
    for marker in ("runs/a/run.lock", f"tables/{listing.OUTPUT_MARKER}", "cat/per_class.csv"):
        (root / marker).touch()
    job = "v1-aaaaaaaa-bbbbbbbb-cccccccc"
    (root / "out.csv").write_text(f"job,file,label\n{job},cat/1.jpg,x\n{job},dog/2.jpg,x")
    assert contents(open_dataset(root)) == {"cat/1.jpg": "cat", "dog/2.jpg": "dog"}
    assert "1 camera raw" in caplog.text


def test_listing_takes_at_most_three_calls_per_image(tmp_path):
    for index in range(900):
        (tmp_path / f"{index}.JPG").touch()
    events = []
    sys.setprofile(lambda _, event, __: events.append(event))
    try:
        images = listing.list_images(tmp_path)
    finally:
        sys.setprofile(None)
    assert len(images[b""]) == 900
    assert events.count("call") + events.count("c_call") <= 3 * 900


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bars_are_shown_only_on_a_terminal(write_images, monkeypatch, is_terminal):
    monkeypatch.setattr(index_cache, "_PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    stderr.isatty = lambda: is_terminal
    open_dataset(write_images("a/1.jpg", "a/2.jpg", "b/3.jpg"), min_image_side=1)
    for title in ("Looking for copies", "Finding duplicates", "Reading sizes"):
        assert (title in stderr.getvalue()) == is_terminal
