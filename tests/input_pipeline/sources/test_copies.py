"""Copies of an image stay on one side of our hold-out, and are counted across the user's splits."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from input_pipeline.sources import copies
from input_pipeline.sources.discover import open_dataset
from input_pipeline.sources.hold_out import HeldOut
from input_pipeline.sources.photos import open_photos

PATHS = [f"{name}/{number}.jpg" for name in "ab" for number in range(40)]


def sides(dataset):
    """Returns the contents of the training files, and of the held-out ones."""
    return tuple({s.get(i)[0] for i in range(len(s))} for s in dataset.splits.values())


def noise(format, changed_row=None, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (128, 128, 3), np.uint8)
    if changed_row is not None:
        pixels[changed_row, 64] ^= 128
    Image.fromarray(pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_one_changed_pixel_makes_another_image(format):
    files = [noise(format, row, quality=95) for row in (None, 3, 40, 100)]
    assert len(set(map(copies.id_of_bytes, files))) == 4


def test_a_jpegs_metadata_does_not():
    tagged = noise("JPEG", comment="a caption", xmp=b"<x/>" * 999)
    assert copies.id_of_bytes(tagged) == copies.id_of_bytes(noise("JPEG"))


@pytest.mark.parametrize("name", ["{0}/Copy of {1}", "b/from {0} {1}"])
def test_a_copy_follows_its_original(write_images, name):
    root = write_images(*PATHS)
    before = sides(open_dataset(root))
    for path in PATHS:
        shutil.copy(root / path, root / name.format(*path.split("/")))
    dataset = open_dataset(root)
    assert sides(dataset) == before
    assert len(dataset.split("all")) == 160
    assert dataset.copies_in_training("validation") == 0
    assert open_dataset(root, as_version_1=True).copies_in_training("validation") > 0


def test_copies_join_their_groups(write_images, contents):
    root = write_images(*PATHS)
    for number in range(0, 40, 2):
        shutil.copy(root / f"a/{number}.jpg", root / f"a/{number + 1}.jpg")
    rows = (f"{path},{path[0]},{path[2:-4]}" for path in PATHS)
    (root / "t.csv").write_text("\n".join(["file,label,group", *rows]))
    held = open_dataset(root / "t.csv").split("val")
    names = {held.name(index).removeprefix(f"{root}/") for index in range(len(held))}
    pairs = {int(name[2:-4]) // 2 for name in names}
    assert names == {path for path in PATHS if int(path[2:-4]) // 2 in pairs}


def test_a_recorded_hold_out_outlasts_any_change_of_files(write_images):
    root = write_images(*PATHS)
    first = open_dataset(root)
    trained, held = sides(first)
    for number, path in enumerate(PATHS):
        (shutil.copy if number % 2 else shutil.move)(root / path, root / f"{path[0]}/{number}.j")
    write_images(*(f"a/new{number}.jpg" for number in range(20)))
    assert sides(open_dataset(root))[1] != held
    now_trained, now_held = sides(
        first.reopen(held_out=HeldOut.from_text(first.held_out.to_text()))
    )
    assert now_held == held
    assert now_trained > trained


def test_unlabelled_photos_keep_their_copies_and_their_hold_out(write_images):
    root = write_images(*PATHS)
    shutil.copytree(root / "a", root / "again")
    first = open_photos(str(root))
    trained, held = sides(first)
    assert not trained & held
    write_images(*(f"new{number}.jpg" for number in range(40)))
    assert sides(first.reopen(held_out=first.held_out))[1] == held


def test_copies_across_the_users_splits_are_counted(write_images):
    root = write_images(
        *(f"{split}/{path}" for split in ("train", "val", "test") for path in PATHS)
    )
    for target in ("val/a/x.jpg", "val/b/x.jpg", "test/a/x.jpg"):
        shutil.copy(root / "train/a/0.jpg", root / target)
    for split in ("train", "val"):
        (root / split / "a/empty.jpg").touch()
    dataset = open_dataset(root)
    assert list(map(dataset.copies_in_training, ("validation", "test", "all"))) == [2, 1, 3]


def test_only_changed_files_are_read_again(write_images, monkeypatch):
    monkeypatch.setattr(copies, "MIN_FILES_TO_CACHE", 0)
    root = write_images(*PATHS)
    open_dataset(root)
    read, real = [], copies.id_of_file
    monkeypatch.setattr(copies, "id_of_file", lambda path: read.append(path) or real(path))
    shutil.copy(root / "a/1.jpg", root / "a/10.jpg")
    assert len(set(open_dataset(root).split("all").content_ids())) == len(PATHS) - 1
    assert read == [bytes(root / "a/10.jpg")]


def test_a_slow_disk_gives_the_same_ids(write_images, monkeypatch):
    root = write_images(*PATHS)
    monkeypatch.setattr(copies, "_FILES_PER_TASK", 7)
    monkeypatch.setattr(copies, "_MAX_WAITS_PER_FILE", -1)
    ids = copies.ids_of_files(bytes(root), [bytes(root / path) for path in PATHS])
    assert ids.tolist() == [copies.id_of_bytes((root / path).read_bytes()) for path in PATHS]
