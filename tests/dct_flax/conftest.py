import json
import shutil
from unittest import mock

import pytest

from dct_flax import cli
from dct_flax.config import load_config
from tests.colour_task import tiny, write_images
from tests.runs import SMALL_CONFIG, small_flags
from tests.user_code import isolate_registries


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Runs a command that must succeed, and returns its JSON.

    It does not plot curves.png, which takes a fifth of a short run. test_run_log.py checks that.
    """
    file = tmp_path_factory.mktemp("json") / "result.json"

    def run(*words):
        with mock.patch("dct_flax.reporting.curves.save_curves"):
            assert cli.main([*words, f"--json={file}"]) == 0
        return json.loads(file.read_text())

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail, and returns its message."""

    def refusal(*words):
        capsys.readouterr()
        assert cli.main(words) == 1
        return capsys.readouterr().err

    return refusal


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    write_images(folder / "train", 8, seed=0)
    write_images(folder / "val", 7, seed=1)
    return folder


@pytest.fixture(scope="session")
def finished(run, data, tmp_path_factory):
    return run(*tiny(), f"--data={data}", f"--workdir={tmp_path_factory.mktemp('run')}")


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished["workdir"], tmp_path / "copy")


@pytest.fixture(scope="module")
def small_model():
    """Registers tests/small_model.py for one test module."""
    with isolate_registries():
        load_config(SMALL_CONFIG)
        yield


@pytest.fixture(scope="session")
def small_run(run, data, tmp_path_factory):
    return run(*small_flags(), f"--data={data}", f"--workdir={tmp_path_factory.mktemp('small')}")


@pytest.fixture
def small_copy(small_run, tmp_path):
    return shutil.copytree(small_run["workdir"], tmp_path / "copy")
