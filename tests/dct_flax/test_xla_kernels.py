"""Every command on the plain layers, which a GPU runs, beside the same on the CPU's kernels."""

import json

import numpy as np
import pytest

import dct_flax
from dct_flax.inference.openvino_runner import OpenVinoRunner
from dct_flax.models.cpu.layers import CpuLayers
from tests.colour_task import STEPS, shade, tiny
from tests.runs import log_of, score_of, start_python

XLA = "--config.kernels=xla"


@pytest.fixture
def run_plain(run, monkeypatch):
    """Runs a command that must not touch the CPU's kernels or its runtime."""

    def run_plain(*words):
        with monkeypatch.context() as patch:
            patch.setattr(CpuLayers, "convolve", None)
            patch.setattr(OpenVinoRunner, "__init__", None)
            return run(*words, XLA)

    return run_plain


def losses(result):
    return [row["loss"] for row in log_of(result["workdir"])]


@pytest.fixture(scope="module")
def on_two_devices(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xla")
    script = "import sys; from dct_flax import cli; sys.exit(cli.main())"
    places = f"--data={data}", f"--workdir={folder / 'run'}", f"--json={folder / 'json'}"
    process = start_python(script, *tiny(), XLA, *places, devices=2)
    output = process.communicate()[0]
    assert process.returncode == 0 and "2 x cpu" in output, output
    return json.loads((folder / "json").read_text())


def test_two_devices_train_as_the_kernels_do_and_score_the_same(on_two_devices, finished, run):
    assert losses(on_two_devices) == pytest.approx(losses(finished), rel=2e-3)
    scored = run("eval", f"--model={on_two_devices['workdir']}")
    assert score_of(scored) == pytest.approx(score_of(on_two_devices), rel=1e-4)


def test_a_run_may_switch_when_it_resumes(run_plain, run, data, finished, copy, tmp_path):
    longer = *tiny(num_steps=STEPS + 2), f"--data={data}", f"--workdir={copy}"
    assert losses(run_plain(*longer))[:STEPS] == losses(finished)
    assert run(*longer, f"--config.num_steps={STEPS + 3}")["step"] == STEPS + 3


def test_fine_tuning(run_plain, run, data, finished, tmp_path):
    start = *tiny(num_steps=2, optimizer="sgd"), f"--config.init={finished['workdir']}"
    tuned = run_plain(*start, f"--data={data}", f"--workdir={tmp_path / 'xla'}")
    expected = run(*start, f"--data={data}", f"--workdir={tmp_path / 'auto'}")
    assert losses(tuned) == pytest.approx(losses(expected), rel=1e-3)
    assert losses(tuned)[0] < losses(finished)[0]


def test_scoring_exporting_and_predicting(run_plain, run, finished, tmp_path):
    model = f"--model={finished['workdir']}"
    assert score_of(run_plain("eval", model)) == pytest.approx(score_of(finished), rel=1e-4)
    run("export", model, f"--out={tmp_path / 'out'}", XLA)
    (tmp_path / "a.jpg").write_bytes(shade(0))
    (row,) = run_plain("predict", f"--model={tmp_path / 'out'}", str(tmp_path / "a.jpg"))
    expected = np.sort(dct_flax.load(finished["workdir"]).predict(shade(0))[0])[::-1]
    assert [label["probability"] for label in row["top"]] == pytest.approx(expected, abs=1e-4)


def test_other_kernels_are_refused(refusal, finished):
    assert "xla" in refusal("eval", f"--model={finished['workdir']}", "--config.kernels=cuda")
