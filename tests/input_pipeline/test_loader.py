import dataclasses
import importlib
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from input_pipeline import DataError, loader
from input_pipeline.loader import SkipLog, evaluation_batches, training_batches
from input_pipeline.preprocessing import Augmentation, Preprocessing
from input_pipeline.support.threads import usable_cores
from tests.pictures import encode, picture

SMALL = Preprocessing(resize_size=20, crop_size=(16, 16))
both_loaders = pytest.mark.parametrize("kind", ["tf_data", "threads"])


class Grays:
    """Example i has the label i and the gray level 2 i."""

    def __init__(self, count, bad=()):
        self.files = [encode(Image.new("L", (20, 20), 2 * i), quality=100) for i in range(count)]
        for index in bad:
            self.files[index] = self.files[index][:100]

    def __len__(self):
        return len(self.files)

    def get(self, index):
        return self.files[index], index

    def name(self, index):
        return f"gray{index}.jpg"


def train(source, steps, kind="threads", seed=0, batch_size=8, **options):
    return list(
        training_batches(
            source, SMALL, batch_size=batch_size, seed=seed, steps=steps, loader=kind, **options
        )
    )


def joined(batches, key):
    return np.concatenate([batch[key] for batch in batches])


def shown_labels(batches):
    return np.rint((joined(batches, "y")[:, 0, 0, 0] / 8 + 128) / 2)


def test_each_epoch_is_a_new_order_of_every_example():
    batches = train(Grays(20), range(5))
    first, second = joined(batches, "label").reshape(2, 20).tolist()
    assert sorted(first) == sorted(second) == list(range(20)) and first != second
    np.testing.assert_array_equal(shown_labels(batches), first + second)
    assert joined(train(Grays(20), range(2), seed=1), "label").tolist() != first[:16]


def test_a_batch_may_be_larger_than_the_data():
    assert np.bincount(joined(train(Grays(3), range(1), batch_size=9), "label")).tolist() == [
        3,
        3,
        3,
    ]


@both_loaders
@pytest.mark.parametrize("threads", [1, 3])
def test_a_resumed_run_sees_the_batches_of_an_unbroken_one(kind, threads):
    source = Grays(20, bad=[4])
    source.files[5:] = [encode(picture(30, 40, seed)) for seed in range(15)]
    unbroken, resumed = train(source, range(9)), train(source, range(4, 9), kind, threads=threads)
    for key in ("y", "cbcr", "label"):
        np.testing.assert_array_equal(joined(resumed, key), joined(unbroken[4:], key))
        assert resumed[0][key].flags.writeable


@pytest.mark.parametrize("mixup", [0, 0.5])
@pytest.mark.parametrize("hosts", [2, 8])
def test_the_hosts_slices_make_up_a_single_hosts_batches(hosts, mixup):
    source = Grays(24, bad=[0, 1, 2])
    source.files[3:] = [encode(picture(30, 40, seed)) for seed in range(21)]
    augmentation = Augmentation(mixup=mixup, brightness=0.4, min_area=0.5)
    preprocessing = dataclasses.replace(SMALL, augmentation=augmentation)
    options = {"batch_size": 8, "seed": 3, "steps": range(6), "loader": "threads"}
    parts = [
        training_batches(source, preprocessing, **options, part=(host, hosts))
        for host in range(hosts)
    ]
    whole = training_batches(source, preprocessing, **options)
    for batch, *slices in zip(whole, *parts, strict=True):
        assert ("mix_weight" in batch) == bool(mixup)
        for key in batch:
            np.testing.assert_array_equal(joined(slices, key), batch[key])


def test_a_host_reads_only_its_slice():
    source, read = Grays(24), []
    source.get = lambda index: (read.append(index), Grays.get(source, index))[1]
    labels = joined(train(source, range(3), part=(1, 4)), "label")
    assert sorted(read) == sorted(labels) and len(read) == 6


def test_a_bad_file_is_named_once_and_shifts_no_label(caplog):
    skipped = SkipLog()
    batches = train(Grays(40, bad=[3, 17]), range(15), skipped=skipped)
    np.testing.assert_array_equal(shown_labels(batches), joined(batches, "label"))
    assert set(joined(batches, "label")) == set(range(40)) - {3, 17}
    assert [error.file for error in skipped.errors] == ["gray3.jpg", "gray17.jpg"]
    assert caplog.text.count("gray17.jpg: truncated") == 1


@both_loaders
@pytest.mark.parametrize(("count", "bad"), [(100, range(0, 100, 3)), (4, range(4)), (1, [0])])
def test_training_stops_when_the_data_is_wrong(kind, count, bad):
    with pytest.raises(
        DataError, match=r"^\d+ of the \d+ training files tried are bad.*gray\d+\.jpg"
    ):
        train(Grays(count, bad), range(20), kind)


def test_a_read_error_is_retried_then_stops_the_run(monkeypatch):
    monkeypatch.setattr(loader, "RETRY_SECONDS", (0, 0))

    class Flaky(Grays):
        def get(self, index):
            if index == 2 and next(failures, None):
                raise OSError(5, "Input/output error")
            return super().get(index)

    failures = iter([True] * 2)
    assert 2 in joined(train(Flaky(8), range(1)), "label")
    failures = iter([True] * 3)
    with pytest.raises(DataError, match=r"gray2\.jpg: Input/output error"):
        train(Flaky(8), range(1))


@pytest.mark.parametrize("batch_size", [1, 7, 21, 50])
def test_evaluation_counts_each_good_image_once(batch_size):
    skipped = SkipLog()
    batches = list(
        evaluation_batches(Grays(21, bad=[5]), SMALL, batch_size=batch_size, skipped=skipped)
    )
    mask = joined(batches, "mask")
    assert {len(batch["y"]) for batch in batches} == {batch_size} and len(skipped) == 1
    assert joined(batches, "label")[mask].tolist() == [*range(5), *range(6, 21)]
    np.testing.assert_array_equal(shown_labels(batches)[mask], joined(batches, "label")[mask])


@pytest.mark.parametrize("kind", ["tf_data", "threads", "evaluation"])
@pytest.mark.parametrize("batch_size", [2, 48])
def test_more_threads_than_cores_wait_for_storage_together(kind, batch_size):
    source, all_waiting = Grays(48), threading.Barrier(48, timeout=120)
    source.get = lambda index: (all_waiting.wait(), Grays.get(source, index))[1]
    options = {"batch_size": batch_size, "threads": 48 * (1 if batch_size == 2 else usable_cores())}
    if kind == "evaluation":
        batches = list(evaluation_batches(source, SMALL, **options))
    else:
        batches = train(source, range(48 // batch_size), kind, **options)
    assert sorted(shown_labels(batches)) == list(range(48))


def test_iterators_left_early_leave_no_threads():
    source, before = Grays(40), threading.active_count()
    for _ in range(20):
        next(evaluation_batches(source, SMALL, batch_size=2))
    assert threading.active_count() <= before


def test_gpus_are_hidden_from_tensorflow_only_on_request(monkeypatch):
    from input_pipeline import tf_data

    calls = []
    monkeypatch.setattr(tf_data.tf.config, "set_visible_devices", lambda *call: calls.append(call))
    importlib.reload(tf_data)
    train(Grays(8), range(1), "tf_data")
    assert calls == []
    tf_data.hide_gpus()
    assert calls == [([], "GPU")]


@pytest.mark.parametrize("output", ["dct", "rgb"])
def test_the_dataset_has_static_shapes_and_the_same_batches_on_every_pass(output):
    from input_pipeline.tf_data import make_dataset

    preprocessing = dataclasses.replace(SMALL, output=output, augmentation=Augmentation(mixup=1))
    options = {"batch_size": 4, "seed": 1, "steps": range(2, 5)}
    dataset = make_dataset(Grays(20), preprocessing, **options)
    wanted = list(training_batches(Grays(20), preprocessing, loader="threads", **options))
    assert len(dataset) == 3 and dataset.element_spec.keys() == wanted[0].keys()
    for key, spec in dataset.element_spec.items():
        assert (spec.shape, spec.dtype) == (wanted[0][key].shape, wanted[0][key].dtype)
        for _ in range(2):
            np.testing.assert_array_equal(joined(dataset, key), joined(wanted, key))


def test_keras_learns_from_the_mapped_dataset():
    from input_pipeline.tf_data import make_dataset, tf

    dataset = make_dataset(Grays(100), SMALL, batch_size=10, seed=0, steps=range(10)).map(
        lambda batch: (tf.cast(batch["y"][:, 0, 0, :1], "float32") / 1000, batch["label"])
    )
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile(tf.keras.optimizers.SGD(0.5), "mse")
    assert model.fit(dataset, epochs=5, shuffle=False, verbose=0).history["loss"][-1] < 0.1


def test_the_package_imports_neither_jax_nor_tensorflow():
    code = "import sys, input_pipeline.loader; print({'jax', 'tensorflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
