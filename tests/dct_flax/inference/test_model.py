"""`dct_flax.load` and the model that it returns."""

import io
import itertools
import json
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import dct_flax
from dct_flax.inference import opening
from dct_flax.models.cpu.features import HAS_BFLOAT16
from dct_flax.pretrained import loading, teacher
from dct_flax.pretrained.catalog import PRETRAINED
from dct_flax.pretrained.hub import PINS
from dct_flax.runs import load_model
from input_pipeline import ImageError
from input_pipeline.errors import UserError
from tests.colour_task import ROOT, shade
from tests.runs import start_python


@pytest.fixture(scope="module")
def images():
    return [shade(seed) for seed in range(7)]


def test_predictions_give_the_score_that_training_ended_with(model, finished, data):
    probabilities = model.predict(data / "val")
    labels = [model.class_names.index(file.split("/")[-2]) for file in probabilities.files]
    assert len(labels) == finished["examples"]
    assert (probabilities.argmax(1) == labels).mean() == pytest.approx(finished["top1"])
    loss = -np.log(probabilities[np.arange(len(labels)), labels]).mean()
    assert loss == pytest.approx(finished["loss"], rel=1e-3, abs=1e-5)


def test_paths_and_bytes_agree_alone_and_in_any_company(model, images, tmp_path):
    together = model.predict(images)
    assert (together.shape, together.dtype) == ((7, 3), np.float32)
    assert len(np.unique(together, axis=0)) == 7
    path = tmp_path / "no suffix"
    path.write_bytes(images[2])
    for given in (images[2], path, str(path), [path], iter([bytearray(images[2])]), tmp_path):
        np.testing.assert_allclose(model.predict(given), together[2:3], atol=1e-5)
    assert model.predict([]).shape == (0, 3)
    assert type(together.max()) is np.float32 and type(together[0]) is np.ndarray


def test_an_embedding_is_what_the_classifier_reads(model, finished, images):
    classifier = load_model(finished["workdir"]).variables["params"]["classifier"]
    logits = model.embed(images) @ classifier["kernel"] + classifier["bias"]
    np.testing.assert_allclose(softmax(logits, axis=1), model.predict(images), atol=1e-5)


def test_a_bad_image_raises_or_keeps_its_row(model, images):
    mixed = [*images[:5], b"not an image", images[5], "missing.jpg"]
    with pytest.raises(ImageError, match="image 5"):
        model.predict(mixed)
    masked = model.predict(mixed, on_error="mask")
    assert [row for row, error in enumerate(masked.errors) if error] == [5, 7]
    assert masked.errors[7].file == "missing.jpg"
    assert np.isnan(masked[[5, 7]]).all()
    np.testing.assert_allclose(masked[[0, 1, 2, 3, 4, 6]], model.predict(images[:6]), atol=1e-5)
    with pytest.raises(UserError, match="not int"):
        model.predict([7])


def test_no_number_of_images_compiles_anything_new(model, images, monkeypatch):
    for count in (2 * model.runner.batch_sizes[0], 2, 1):
        model.predict(images[:1] * count)
    monkeypatch.setattr(model.runner, "_compile", None)
    for count in range(1, 20):
        assert len(model.predict(images[:1] * count)) == count


def test_a_stream_reads_only_a_little_ahead_and_leaves_no_threads(model, images):
    taken = itertools.count()
    stream = model.stream(images[next(taken) % 7] for _ in itertools.count())
    assert len(list(itertools.islice(stream, 100))) == 100
    stream.close()
    assert 100 < next(taken) < 100 + 6 * model.runner.batch_sizes[0]
    assert not [thread for thread in threading.enumerate() if "loader" in thread.name]


def test_a_stream_of_large_arrays_takes_smaller_batches(model, images, monkeypatch):
    frame, taken = np.asarray(Image.open(io.BytesIO(images[0]))), itertools.count()
    monkeypatch.setattr("dct_flax.inference.model._MAX_QUEUED_BATCH_BYTES", frame.nbytes)
    stream = model.stream(frame for _ in taken)
    np.testing.assert_allclose(next(stream).probabilities, model.predict(frame)[0], atol=1e-6)
    stream.close()
    assert next(taken) < 8 <= model.runner.batch_sizes[0]


def test_load_takes_a_dtype_and_sizes(model, finished, images, run):
    assert model.macs == next(iter(run("cost", f"--model={finished['workdir']}").values()))["macs"]
    assert dct_flax.load(finished["workdir"], crop_size=64).macs > 3 * model.macs
    rounded = dct_flax.load(finished["workdir"], dtype="bfloat16")
    change = np.abs(rounded.predict(images[0]) - model.predict(images[0])).max()
    assert change < 0.05 and (change > 0 or not HAS_BFLOAT16)
    assert rounded.fingerprint() != model.fingerprint()


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, dct_flax; sys.exit(bool({'jax', 'numba', 'numpy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_open_files_pillow_images_and_arrays_are_images_too(model, images):
    opened = Image.open(io.BytesIO(images[0]))
    expected, forms = model.predict(images[0]), [io.BytesIO(images[0]), opened, np.asarray(opened)]
    for given in (*forms, forms, np.stack([opened, opened])):
        found = model.predict(given)
        np.testing.assert_allclose(found, expected.repeat(len(found), axis=0), atol=0.05)
    assert len(model.embed(forms)) == 3 and len(found) == 2


def test_a_result_keeps_its_files_and_errors_through_pickle(model, images):
    rows = pickle.loads(pickle.dumps(model.predict([images[0], "gone.jpg"], on_error="mask")))
    assert (rows.files[1], rows.errors[0], rows.errors[1].file) == ("gone.jpg", None, "gone.jpg")
    np.testing.assert_allclose(rows[:1], model.predict(images[0]), atol=1e-5)


def test_a_fork_works_until_a_network_has_run_and_nothing_reports_to_intel(finished, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    script = """
import os, sys, dct_flax
from tests.colour_task import shade
sys.path.insert(0, sys.argv[2])
model = dct_flax.load(sys.argv[1])
for _ in range(2):
    if not os.fork():
        try:
            print("child:", model.predict([shade(0)] * 4).shape, flush=True)
        except ValueError as error:
            print("child:", error, flush=True)
        os._exit(0)
    os.wait()
    model.predict(shade(0))
assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
"""
    process = start_python(script, finished["workdir"], tmp_path)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0, output
    assert "child: (4, 3)" in output and "child: This process was forked" in output


def test_int8_calibrates_on_the_training_images_and_scores_alike(model, finished, images, run):
    quantised = dct_flax.load(finished["workdir"], dtype="int8")
    assert 0 < np.abs(quantised.predict(images) - model.predict(images)).max() < 0.1
    assert quantised.dtype == "int8" and quantised.fingerprint() != model.fingerprint()
    score = run("eval", f"--model={finished['workdir']}", "--config.dtype=int8")
    assert score["top1"] == finished["top1"] and score["loss"] != finished["loss"]
    assert score["majority"] == pytest.approx(1 / 3)


def test_xla_divides_batches_among_devices_without_openvino_or_the_cpu_kernels(
    model, finished, data, tmp_path
):
    script = """
import sys
sys.modules.update(dict.fromkeys(["openvino", "onnx", "dct_flax.models.cpu.xla_calls"]))
import numpy as np
from dct_flax import cli
from dct_flax.inference.runners import make_runner
from dct_flax.pretrained.loading import open_model
workdir, images, output_directory = sys.argv[1:]
for command in (["eval"], ["predict", images, "--embeddings"]):
    flags = f"--model={workdir}", f"--json={output_directory}/{command[0]}.json"
    assert cli.main([*command, *flags, "--config.kernels=xla"]) == 0
saved = open_model(workdir, overrides={"kernels": "xla"})
network, preprocessing = saved.build(saved.config)
layout = preprocessing.layout().items()
batch = {key: np.indices((21, *shape), dtype)[0] for key, (shape, dtype) in layout}
runners = [make_runner(network, preprocessing, saved.variables, one_device=x) for x in (0, 1)]
divided, whole = (next(runner.run(x for x in [batch]))["logits"] for runner in runners)
np.testing.assert_allclose(divided, whole, rtol=1e-3, atol=1e-4)
"""
    process = start_python(script, finished["workdir"], data / "val", tmp_path, devices=2)
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0 and output.count("XLA on 2 x cpu") == 2, output
    metrics, rows = (json.loads((tmp_path / f"{x}.json").read_text()) for x in ("eval", "predict"))
    assert (metrics["examples"], metrics["top1"]) == (21, finished["top1"])
    assert metrics["loss"] == pytest.approx(finished["loss"], rel=1e-3, abs=1e-5)
    embeddings = [row["embedding"] for row in rows]
    np.testing.assert_allclose(embeddings, model.embed(data / "val"), rtol=1e-3, atol=1e-4)


def test_a_damaged_cached_graph_is_written_again(finished, images, tmp_path, monkeypatch):
    """A run stands in for a pretrained model, whose weights would be a download."""
    saved, trace_counter = load_model(finished["workdir"]), itertools.count()
    weights_digest = PINS[PRETRAINED["dct_resnet50"].teacher].sha256
    monkeypatch.setattr(loading, "open_model", lambda *_: (saved, next(trace_counter))[0])
    monkeypatch.setattr(teacher, "find_weights", str)
    monkeypatch.setattr(opening, "sha256", lambda _: weights_digest)
    monkeypatch.setattr(opening, "cache_directory", lambda _: tmp_path)
    expected = dct_flax.load("dct_resnet50").predict(images[0])
    for name in ("graph.bin", "fields.bin"):
        (file,) = tmp_path.rglob(name)
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)
        for _ in range(2):
            np.testing.assert_array_equal(
                dct_flax.load("dct_resnet50").predict(images[0]), expected
            )
    assert next(trace_counter) == 3
