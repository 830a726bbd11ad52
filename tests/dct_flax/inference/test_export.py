import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax

import dct_flax
from dct_flax.inference import export as writer
from dct_flax.inference import run_sample
from dct_flax.inference.export_files import write_readme
from dct_flax.runs.exports import read_exported
from input_pipeline.batches import make_batch
from tests.colour_task import ROOT, contents, shade, tiny, write_images


@pytest.fixture(scope="module")
def exported(run, finished, tmp_path_factory):
    """An export that has been moved since."""
    folder = tmp_path_factory.mktemp("export")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "skimage", None)  # Only the demonstration needs it.
        run("export", f"--model={finished['workdir']}", f"--out={folder / 'first'}")
    assert [path.name for path in folder.iterdir()] == ["first"]
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def editable(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "model")


def test_the_model_and_its_stablehlo_predict_as_the_run_does(exported, finished):
    images = [shade(seed) for seed in range(3)]
    original, loaded = dct_flax.load(finished["workdir"]), dct_flax.load(exported)
    assert loaded.fingerprint() == original.fingerprint()
    assert loaded.class_names == ["blue", "green", "red"]

    program = jax.export.deserialize(bytearray((exported / "model.stablehlo").read_bytes()))
    batch = make_batch(images, loaded.preprocessing)
    inputs = {"y": batch["y"], "cbcr": batch["cbcr"]}
    outputs = program.call(load_file(exported / "weights.safetensors"), inputs)
    assert outputs["logits"].dtype == np.float32
    np.testing.assert_allclose(softmax(outputs["logits"], 1), original.predict(images), atol=1e-4)


def test_no_local_path_is_exported(exported, data):
    for file, content in contents(exported).items():
        for path in (ROOT, data, sys.prefix):
            assert os.fsencode(path) not in content, file


def test_predict_on_several_devices_needs_no_heavy_import(exported, data, tmp_path):
    line = ["-X", "importtime", ROOT / "main.py", "predict", f"--model={exported}", data / "train"]
    done = subprocess.run(
        [sys.executable, *line, f"--json={tmp_path / 'rows.json'}"],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "jax" in imported
    assert not imported & {"tensorflow", "orbax.checkpoint", "optax", "huggingface_hub"}
    rows = json.loads((tmp_path / "rows.json").read_text())
    expected = dct_flax.load(exported).predict(data / "train")
    assert [row["file"] for row in rows] == expected.files
    assert [row["top"][0]["probability"] for row in rows] == pytest.approx(
        expected.max(1), abs=1e-5
    )


def test_an_export_keeps_its_groups_and_knows_its_held_out_images(
    run, refusal, tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "_write_program", lambda *_: None)
    monkeypatch.setattr(writer, "_write_onnx", lambda *_: None)
    monkeypatch.setattr(writer, "_check_in_fresh_process", lambda _: None)
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "photos", 10, seed=0)
    (tmp_path / "groups.csv").write_text("class,group\nblue,sea\ngreen,leaf\nred,fire\n")
    trained = run(*tiny(num_steps=1, class_groups="groups.csv"), "--data=photos", "--workdir=run")
    run("export", "--model=run", "--out=model")
    (tmp_path / "groups.csv").unlink()
    shutil.rmtree("run")
    assert run("eval", "--model=model", "--data=photos")["examples"] == trained["examples"] < 30
    assert "--data" in refusal("eval", "--model=model")


def test_the_sample_catches_a_wrong_program(editable):
    weights = load_file(editable / "weights.safetensors")
    weights["params/classifier/kernel"] *= 1.001
    save_file(weights, editable / "weights.safetensors")
    with pytest.raises(SystemExit, match="logits"):
        run_sample.check_sample(editable)


def test_a_failed_export_leaves_nothing(exported, refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_write_program", lambda *_: None)
    monkeypatch.setattr(run_sample, "__file__", "absent.py")  # Fails without importing JAX.
    assert "failed its test" in refusal("export", f"--model={exported}", f"--out={tmp_path}/new")
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(exported, editable, refusal):
    before = contents(editable)
    for out in (editable, editable / "model.json"):
        assert "left alone" in refusal("export", f"--model={exported}", f"--out={out}")
    assert contents(editable) == before


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("model.json", b'"version": 1', b'"version": 2', "format version 2"),
        ("model.json", b'"class_names"', b'"names"', "damaged"),
        ("model.json", b'"blue",', b"", "names 2 classes"),
        ("weights.safetensors", b"F32", b"I32", "damaged"),
    ],
)
def test_damage_is_named(file, old, new, message, editable, data, refusal):
    (editable / file).write_bytes((editable / file).read_bytes().replace(old, new, 1))
    assert message in refusal("predict", f"--model={editable}", str(data))


def test_the_onnx_graph_runs_in_onnx_runtime_without_jax(exported):
    script = """
import json, sys, numpy as np, onnxruntime
from safetensors.numpy import load_file
session = onnxruntime.InferenceSession("model.onnx")
sample = load_file("sample.safetensors")
for rows in ([0], [1, 0, 1]):
    inputs = {x.name: sample[x.name][rows] for x in session.get_inputs()}
    for name, found in zip(["logits", "embedding"], session.run(["logits", "embedding"], inputs)):
        rounding_error = 8 * np.spacing(np.abs(sample[name]).max())  # Of sums that cancel.
        np.testing.assert_allclose(found, sample[name][rows], atol=rounding_error, rtol=1e-4)
assert "jax" not in sys.modules and inputs["y"].dtype == np.int16
print(json.dumps(session.get_modelmeta().custom_metadata_map))
"""
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=exported, env=quiet)
    described = {key: json.loads(text) for key, text in json.loads(printed).items()}
    assert described["class_names"] == ["blue", "green", "red"]
    assert described["preprocessing"]["crop_size"] == [32, 32]


def test_the_readmes_example_runs_without_dct_flax(editable, finished):
    readme = (editable / "README.md").read_text()
    assert f"| `top1` | {round(finished['top1'], 4)} |" in readme and "2  red" in readme
    (editable / "photo.jpg").write_bytes(shade(0))
    blocked = "import sys; sys.modules.update(dict.fromkeys(['dct_flax', 'input_pipeline', 'jax']))"
    script = f"{blocked}\n{readme.split('```')[1].removeprefix('python')}"
    quiet = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=editable, env=quiet)
    model = dct_flax.load(editable)
    assert printed.decode().strip() == model.class_names[model.predict([shade(0)]).argmax()]


def test_class_names_stay_text_in_the_readme(exported, tmp_path):
    names = ("<img src=x>", "a\n# b", "```{name}")
    saved = dataclasses.replace(read_exported(exported), class_names=names)
    write_readme(saved, None, True, tmp_path)
    assert (tmp_path / "README.md").read_text().splitlines()[-4:] == [
        "",
        "        0  <img src=x>",
        "        1  a\\n# b",
        "        2  ```{name}",
    ]


def test_int8_needs_an_export_that_carries_its_calibration(
    run, refusal, finished, exported, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "_check_in_fresh_process", lambda _: None)
    assert "Export its run" in refusal(
        "predict", f"--model={exported}", "--config.dtype=int8", str(data)
    )
    run("export", f"--model={finished['workdir']}", "--config.dtype=int8", f"--out={tmp_path}")
    assert b"QuantizeLinear" in (tmp_path / "model.onnx").read_bytes()
    from_run = dct_flax.load(finished["workdir"], dtype="int8")
    assert dct_flax.load(tmp_path).fingerprint() == from_run.fingerprint()


def test_an_export_that_another_beats_to_the_name_leaves_that_alone(
    exported, refusal, tmp_path, monkeypatch
):
    def other_finishes(*_):
        assert not list(tmp_path.iterdir())  # So a kill would leave nothing here.
        shutil.copytree(exported, tmp_path / "out")

    monkeypatch.setattr(writer, "_write_program", other_finishes)
    monkeypatch.setattr(writer, "_write_onnx", lambda *_: None)
    monkeypatch.setattr(writer, "_check_in_fresh_process", lambda _: None)
    assert "left alone" in refusal("export", f"--model={exported}", f"--out={tmp_path / 'out'}")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert list(contents(tmp_path).values()) and (tmp_path / "out/model.onnx").exists()
