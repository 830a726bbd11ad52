"""Hold-outs, subsets, class groups, and matching a model's classes."""

from collections import Counter

import numpy as np
import pytest

from input_pipeline.errors import DataError, UserError
from input_pipeline.sources.classes import find_classes, imagenet_classes
from input_pipeline.sources.discover import open_dataset
from input_pipeline.sources.hold_out import hold_out
from input_pipeline.sources.selection import imagenet_subset
from input_pipeline.sources.split import Split, stable_keys


def numbered(count, classes):
    keys = stable_keys(b"img_%05d.jpg" % index for index in range(count))
    return Split.of(None, np.arange(count) % classes, keys)


def test_a_fifth_of_each_class_is_held_out_and_new_files_move_nothing():
    held = hold_out(numbered(20_000, 4))["validation"]
    np.testing.assert_allclose(np.bincount(held.labels) / 5000, 0.2, atol=0.02)
    later = hold_out(numbered(30_000, 4))["validation"].positions
    np.testing.assert_array_equal(later[later < 20_000], held.positions)


@pytest.mark.parametrize(("count", "classes"), [(2, 1), (3, 2), (4, 2), (60, 50)])
def test_tiny_sets_train_every_class_and_score_something(count, classes):
    splits = hold_out(numbered(count, classes))
    assert set(splits["train"].labels) == set(range(classes))
    assert len(splits["validation"]) == count - len(splits["train"]) > 0


def test_max_examples_is_balanced_and_nested(write_images, contents):
    sizes = {"a": 30, "b": 10, "c": 2}
    root = write_images(
        *(f"{s}/{c}/{i}.jpg" for s in ("train", "val") for c, n in sizes.items() for i in range(n))
    )
    small, large = (open_dataset(root, max_examples=count) for count in (6, 12))
    for split in ("train", "val"):
        assert Counter(contents(large, split).values()) == {"a": 5, "b": 5, "c": 2}
        assert contents(small, split).items() < contents(large, split).items()
    assert small.fingerprint != large.fingerprint
    with pytest.raises(UserError, match="at least 1"):
        open_dataset(root, max_examples=0)


def test_a_models_classes_are_matched_by_name(write_images):
    dataset = open_dataset(write_images("val/Golf_Ball/1.jpg", "val/n01440764/2.jpg"))
    for classes in (list(imagenet_classes()), list(imagenet_classes().values())):
        assert dataset.for_classes(classes).split("val").labels.tolist() == [574, 0]
    assert dataset.for_classes(["x", "tench", "golf ball"]).fingerprint == dataset.fingerprint
    with pytest.raises(DataError, match="does not know: 'Golf_Ball'"):
        dataset.for_classes(["tench", "other"])


def test_the_two_cranes_are_never_confused():
    names = list(imagenet_classes().values())
    assert find_classes(["n02012849", "n03126707"], names) == [134, 517]
    for known in (names, list(imagenet_classes())):
        with pytest.raises(DataError, match="could be any of"):
            find_classes(["crane"], known)


def test_a_users_groups(write_images, contents, tmp_path, caplog):
    root = write_images(*(f"{c}/1.jpg" for c in ("cat", "dog", "oak", "rock")), root=tmp_path / "d")
    table = tmp_path / "kinds.csv"
    table.write_text("Class;Group\r\nCat;animal\r\ndog;animal\r\noak;plant\r\n")
    expected = {"cat/1.jpg": "animal", "dog/1.jpg": "animal", "oak/1.jpg": "plant"}
    assert contents(open_dataset(root, class_groups=str(table))) == expected
    assert "rock" in caplog.text
    for rows, message in [
        ("cta,animal", "does not have: 'cta'"),
        ("cat,animal\ncat,plant", "row 3"),
        ("cat,animal\nCAT,plant", "two groups"),
        ("cat,animal\ndog,Animal", "row 3"),
        ("cat,", "row 2: the group is blank"),
    ]:
        table.write_text(f"class,group\n{rows}")
        with pytest.raises(DataError, match=message):
            open_dataset(root, class_groups=str(table))


def test_the_papers_subset_has_211_classes_in_12_groups():
    subset = imagenet_subset()
    assert len(subset.keys() & imagenet_classes().keys()) == len(subset) == 211
    groups = "ball bear bike bird bottle cat dog fish fruit turtle vehicle sign"  # Section V.
    assert set(subset.values()) == set(groups.split())


def test_both_imagenet_tasks_divide_the_same_training_images(write_images, contents):
    tench, goldfish, beagle, church = "n01440764", "n01443537", "n02088364", "n03028079"
    paths = [f"train/{c}/{i}.jpg" for c in (tench, goldfish, beagle, church) for i in range(20)]
    root = write_images(*paths, f"val/{tench}/1.jpg")
    fine, coarse = (open_dataset(root, class_groups=f"imagenet_{t}") for t in ("fine", "coarse"))
    assert fine.class_names == (tench, goldfish, beagle)
    assert Counter(contents(coarse).values()) == {"fish": 40, "dog": 20}
    assert contents(fine, "val").keys() == contents(coarse, "val").keys() < set(paths)


def test_min_image_side_follows_changed_files(write_images, contents, caplog):
    write_images("train/a/wide.jpg", size=(90, 39))
    root = write_images("train/a/big.jpg", "val/a/big.jpg", size=(40, 50))
    (root / "train/a/empty.jpg").touch()
    assert list(contents(open_dataset(root, min_image_side=40), "train")) == ["train/a/big.jpg"]
    assert "empty.jpg" in caplog.text
    write_images("train/a/wide.jpg", size=(200, 100))
    assert len(open_dataset(root, min_image_side=40).split("train")) == 2
    with pytest.raises(DataError, match=r"validation split .* no image of at least 41"):
        open_dataset(root, min_image_side=41)


def test_summary_counts_each_class(write_images):
    root = write_images("train/007/1.jpg", "train/007/2.jpg", "train/1e3/3.jpg", "val/1e3/4.jpg")
    rows = [line.split() for line in open_dataset(root).summary().splitlines()]
    assert rows[-2:] == [["007", "2", "0"], ["1e3", "1", "1"]]


def test_published_spellings_of_imagenets_classes():
    wnids = list(imagenet_classes())
    with_synonyms = [f"{name}, or so" for name in imagenet_classes().values()]
    assert find_classes(with_synonyms, wnids) == list(range(1000))
    assert find_classes(["n02085620-Chihuahua"], wnids) == [151]


def test_a_hundred_thousand_classes_all_keep_an_image_to_train_on():
    splits = hold_out(numbered(200_000, 100_000))
    assert len(np.unique(splits["train"].labels)) == 100_000
    assert len(splits["validation"]) > 30_000
