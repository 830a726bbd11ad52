import pytest

from dct_flax.config import config_names, load_config, preprocessing_from_config
from dct_flax.overrides import with_overrides
from input_pipeline.errors import UserError


def test_the_default_is_the_papers_recipe():
    config = load_config(None)
    assert config.model == "upsampling_rfa_fbs32"
    assert (config.batch_size, config.num_epochs, config.learning_rate) == (128, 120, 0.05)
    assert config.decay_every * config.num_epochs == 30


@pytest.mark.parametrize("given", ["resnet50", "resnet50.py", "configs/resnet50.py"])
def test_a_config_is_found_from_any_directory(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(given).model == "resnet50"


def test_a_users_file_wins_over_a_built_in_config_of_its_name(tmp_path):
    file = tmp_path / "resnet50.py"
    file.write_text(
        "from dct_flax.config import load_config\n"
        "def get_config():\n    return load_config('alexnet', {'seed': 7})\n"
    )
    assert (load_config(file).model, load_config(file).seed) == ("alexnet", 7)
    file.unlink()
    with pytest.raises(UserError, match="neither"):
        load_config(file)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x = (", "SyntaxError"),
        ("x = 1", "get_config"),
        ("def get_config(): return {}", "base_config"),
        (
            "from dct_flax.config import base_config\n"
            "def get_config(): base_config().batchsize = 1",
            "batch_size",
        ),
    ],
)
def test_a_broken_file_is_explained(body, message, tmp_path):
    (tmp_path / "mine.py").write_text(body)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("num_steps", "12", 12),
        ("num_epochs", "0.5", 0.5),
        ("learning_rate", "1e-3", 0.001),
        ("subsampling", "4:4:4", "4:4:4"),
        ("augmentation.flip", "False", False),
        ("compression.m", "4", 4),
        ("crop_size", "112", 112),
        ("crop_size", "96,128", (96, 128)),
        ("crop_size", "(96, 128)", (96, 128)),
    ],
)
def test_text_is_read_as_the_keys_type(key, text, value):
    assert load_config(None, {key: text})[key] == value


def test_overrides_leave_the_original_alone():
    config = load_config(None)
    with_overrides(config, {"crop_size": 64, "compression.m": 3, "num_steps": 5})
    assert config.to_dict() == load_config(None).to_dict()


def test_asking_for_epochs_replaces_a_configs_steps():
    config = load_config(None, {"num_steps": 5})
    assert with_overrides(config, {"num_epochs": "2"}).num_steps is None
    assert with_overrides(config, {"num_steps": "9", "num_epochs": "2"}).num_steps == 9


@pytest.mark.parametrize(
    ("flip", "mirror_safe", "expected"),
    [(None, True, True), (None, False, False), (True, False, True), (False, True, False)],
)
def test_flips_follow_the_data_unless_set(flip, mirror_safe, expected):
    config = load_config(None, {"augmentation.flip": flip})
    assert preprocessing_from_config(config, mirror_safe=mirror_safe).augmentation.flip is expected


def test_every_config_gives_a_preprocessing():
    outputs = {preprocessing_from_config(load_config(name)).output for name in config_names()}
    assert outputs == {"dct", "rgb"}


def test_sample_bits_reaches_the_preprocessing():
    assert preprocessing_from_config(load_config(None)).sample_bits is None
    assert preprocessing_from_config(load_config(None, {"sample_bits": 12})).sample_bits == 12
