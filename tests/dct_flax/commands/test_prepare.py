import json

import numpy as np
import pytest
from PIL import Image

from dct_flax.cli import main
from input_pipeline.sources.discover import open_dataset

DEFAULT_MODE = ["--config=alexnet_64", "--config.compression.copies=2"]


@pytest.fixture
def prepare(tmp_path):
    random = np.random.default_rng(0)
    for split, label, number in np.ndindex(2, 2, 5):
        folder = tmp_path / "photos" / ("train", "val")[split] / f"class{label}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (30, 40, 3), np.uint8)).save(
            folder / f"{number}.jpg"
        )

    def run(*flags):
        paths = {"data": "photos", "out": "shards", "json": "result.json"}
        code = main(
            ["prepare", *(f"--{key}={tmp_path / name}" for key, name in paths.items()), *flags]
        )
        return None if code else json.loads((tmp_path / "result.json").read_text())

    return run


def test_reports_examples_skipped_files_and_bytes(prepare, tmp_path, capsys):
    (bad := tmp_path / "photos/train/class1/3.jpg").write_text("<html>")
    result = prepare()
    on_disk = sum(file.stat().st_size for file in tmp_path.glob("shards/*.array_record"))
    assert (result["examples"], result["skipped"], result["bytes"]) == (19, 1, on_disk)
    assert result["skipped_files"][0]["file"] == str(bad)
    assert f"Skipped {bad}: " in capsys.readouterr().out


def test_parts_say_when_the_set_is_whole(prepare):
    assert [prepare(f"--part={i}/3")["complete"] for i in (3, 2, 1)] == [False, False, True]


def test_default_mode_prints_the_ratios(prepare, tmp_path, capsys):
    result = prepare(*DEFAULT_MODE)
    on_disk = 10 * 256 * 256 * 3 / (tmp_path / "shards/train-00000.array_record").stat().st_size
    assert (result["computation_ratio"], result["storage_ratio"]) == (12.25, 6.125)
    assert result["storage_ratio_on_disk"] == pytest.approx(on_disk)
    printed = capsys.readouterr().out
    assert "(CR) 12.25, storage ratio (SR) 6.125" in printed
    assert "40x30 -> 256x256 -> 64x64" in printed


def test_traffic_signs_are_not_flipped_by_default(prepare, shared_data, tmp_path):
    prepare(*DEFAULT_MODE, f"--data={shared_data / 'gtsrb'}", "--config.max_examples=2")
    shards = open_dataset(str(tmp_path / "shards"))
    assert not shards.mirror_safe
    assert not shards.prepared.augmentation.flip


def test_an_unusable_config_is_refused_before_anything_is_written(prepare, tmp_path, capsys):
    assert prepare(*DEFAULT_MODE, "--config.compression.n=3") is None
    assert "stride" in capsys.readouterr().err
    assert not (tmp_path / "shards").exists()


def test_data_with_no_readable_image_is_an_error(prepare, tmp_path, capsys):
    for file in tmp_path.glob("photos/*/*/*"):
        file.write_text("version https://git-lfs")
    assert prepare() is None
    assert "None of the images can be read" in capsys.readouterr().err
