"""ImageNet and GTSRB, as their archives unpack."""

import numpy as np
import pytest
from scipy.io import savemat

from input_pipeline.errors import DataError
from input_pipeline.sources.discover import open_dataset

TENCH, GOLDFISH = "n01440764", "n01443537"
FIRST, THIRD = "ILSVRC2012_val_00000001", "ILSVRC2012_val_00000003"
LABEL_FILES = {
    "LOC_val_solution.csv": f"ImageId,PredictionString\n{THIRD},{TENCH} 1\n{FIRST},{GOLDFISH}",
    "imagenet_2012_validation_synset_labels.txt": f"{GOLDFISH}\r\n{GOLDFISH}\r\n{TENCH}\r\n",
    "val.txt": f"{FIRST}.JPEG 1\n{THIRD}.JPEG 0\n",
    "ILSVRC2012_devkit_t12/data/ILSVRC2012_validation_ground_truth.txt": "450\n450\n449\n",
}


@pytest.mark.parametrize("label_file", LABEL_FILES)
@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("train/", "val/"),
        ("train/", ""),
        ("ILSVRC2012_img_train/", "ILSVRC2012_img_val/"),
        ("ILSVRC/Data/CLS-LOC/train/", "ILSVRC/Data/CLS-LOC/val/"),
    ],
)
def test_flat_validation_folder(write_images, contents, label_file, train, val):
    expected = {f"{val}{FIRST}.JPEG": GOLDFISH, f"{val}{THIRD}.JPEG": TENCH}
    root = write_images(f"{train}{TENCH}/1.JPEG", f"{train}{GOLDFISH}/2.JPEG", *expected)
    (root / label_file).parent.mkdir(parents=True, exist_ok=True)
    (root / label_file).write_text(LABEL_FILES[label_file])
    if "devkit" in label_file:
        fields = [("ILSVRC2012_ID", object), ("WNID", object)]
        synsets = np.array([(449, TENCH), (450, GOLDFISH)], fields)
        savemat((root / label_file).with_name("meta.mat"), {"synsets": synsets})
    assert contents(open_dataset(root), "val") == expected
    assert contents(open_dataset(root / val), "val") == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("notes.txt", "", "no label file"),
        ("ILSVRC2012_validation_ground_truth.txt", "1\n2\n3\n", "meta.mat"),
        ("val.txt", "1\n2\n3\n", "no ImageNet class"),
        ("val.txt", f"{FIRST}.JPEG 1\n", f"no ImageNet class for {THIRD}"),
    ],
)
def test_validation_labels_are_never_guessed(write_images, name, text, message):
    root = write_images(f"train/{TENCH}/1.JPEG", f"val/{FIRST}.JPEG", f"val/{THIRD}.JPEG")
    (root / name).write_text(text)
    with pytest.raises(DataError, match=message):
        open_dataset(root)


@pytest.fixture
def gtsrb(write_images, tmp_path):
    root = tmp_path / "a/b/signs"
    for label in ("00000", "00014"):
        folder = f"GTSRB/Final_Training/Images/{label}"
        frames = [
            f"{folder}/{track:05}_{frame:05}.ppm" for track in range(12) for frame in range(3)
        ]
        write_images(*frames, root=root)
        (root / folder / f"GT-{label}.csv").touch()
    write_images("GTSRB/Final_Test/Images/00001.ppm", root=root)
    (root / "GTSRB/Final_Test/Images/GT-final_test.test.csv").write_text("Filename;Width\n")
    return root


def test_gtsrb_with_its_test_labels(gtsrb, contents, caplog):
    (gtsrb / "GT-final_test.csv").write_text(
        "Filename;Width;ClassId\n00000.ppm;5;0\n00001.ppm;5;14"
    )
    dataset = open_dataset(gtsrb)
    assert (dataset.evaluation_split, dataset.mirror_safe) == ("test", False)
    assert len(dataset.split("train")) == 72
    assert contents(dataset, "test") == {"GTSRB/Final_Test/Images/00001.ppm": "00014"}
    assert "00000.ppm" in caplog.text
    assert contents(open_dataset(gtsrb / "GTSRB/Final_Test")) == contents(dataset, "test")


def test_gtsrb_without_test_labels_holds_out_whole_tracks(gtsrb, contents):
    dataset = open_dataset(gtsrb)
    train, held = ({path[:-10] for path in contents(dataset, s)} for s in ("train", "val"))
    assert held
    assert not train & held
    assert not dataset.mirror_safe


def test_real_gtsrb(shared_data):
    dataset = open_dataset(shared_data / "gtsrb")
    assert len(dataset.split("train")) == 520
    assert np.bincount(dataset.split("test").labels).tolist() == [4] * 43
