"""`create_model` gives an ordinary Flax module."""

from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy.special import softmax

import dct_flax
from dct_flax.config import load_config, preprocessing_from_config
from dct_flax.models.backbone import Backbone
from dct_flax.models.build import build_model, input_shapes
from dct_flax.models.variants import variant_from_config
from input_pipeline.batches import make_batch
from tests.colour_task import shade
from tests.runs import start_python


@pytest.fixture(scope="module")
def created(finished):
    network, variables, preprocessing = dct_flax.create_model(finished["workdir"], pretrained=True)
    return network, variables, make_batch([shade(0), shade(1)], preprocessing)


def test_trained_variables_predict_as_the_model_does(created, finished):
    network, variables, batch = created
    expected = dct_flax.load(finished["workdir"]).predict([shade(0), shade(1)])
    found = softmax(jax.jit(network.apply)(variables, batch), axis=1)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_other_classes_get_a_new_classifier_on_the_trained_body(created, finished):
    _, variables, _ = dct_flax.create_model(finished["workdir"], True, num_classes=7)
    params, trained = dict(variables["params"]), dict(created[1]["params"])
    assert params.pop("classifier")["bias"].shape == (7,) != trained.pop("classifier")["bias"].shape
    jax.tree.map(np.testing.assert_array_equal, params, trained)


def test_pooled_features_are_the_embedding_and_the_mean_of_the_last_stage(created, finished):
    _, trained, batch = created
    backbone, variables, _ = dct_flax.create_model(finished["workdir"], True, num_classes=0)
    assert variables["params"].keys() == trained["params"].keys() - {"classifier"}
    pooled = jax.jit(backbone.apply)(variables, batch)
    expected = dct_flax.load(finished["workdir"]).embed([shade(0), shade(1)])
    np.testing.assert_allclose(pooled, expected, atol=1e-4)

    backbone, variables, _ = dct_flax.create_model(finished["workdir"], True, features_only=True)
    stage5 = jax.jit(backbone.apply)(variables, batch)["stage5"]
    np.testing.assert_allclose(stage5.mean((1, 2)), pooled, atol=1e-5)


def test_feature_maps_in_training_mode_update_the_statistics_as_the_network_does(created, finished):
    network, trained, _ = created
    backbone, variables, preprocessing = dct_flax.create_model(
        finished["workdir"], True, features_only=True, crop_size=(32, 64)
    )
    batch = make_batch([shade(0), shade(1)], preprocessing)
    (features, actual), (_, expected) = (
        jax.jit(partial(module.apply, train=True, mutable="batch_stats"))(weights, batch)
        for module, weights in ((backbone, variables), (network, trained))
    )
    sizes = {name: x.shape[1:3] for name, x in features.items()}
    assert sizes == {"input": (4, 8), "stage4": (4, 8), "stage5": (2, 4)}
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


def test_each_stage_has_a_feature_map():
    config = load_config(None, {"crop_size": (32, 64), "variant.depth": 0.1})
    network = build_model(variant_from_config(config), 3, plain=True)
    backbone = Backbone(network, ("classifier",), features_only=True)
    inputs = input_shapes(preprocessing_from_config(config))
    features, _ = jax.eval_shape(backbone.init_with_output, jax.random.key(0), inputs)
    assert {name: x.shape[1:3] for name, x in features.items()} == {
        **dict.fromkeys(("input", "stage2", "stage3"), (4, 8)),
        **{"stage4": (2, 4), "stage5": (1, 2)},
    }


@pytest.mark.parametrize(
    ("name", "last_map"),
    [("alexnet", "conv5"), ("densenet121", "group4"), ("mobilenetv3_large", "stage5")],
)
def test_backbone_is_a_submodule_of_the_users_network(name, last_map):
    config = load_config(name, {"crop_size": 64, "variant.width": 0.125})
    if name != "alexnet":
        config.variant.depth = 0.1
    network = build_model(variant_from_config(config), 10, plain=True)

    class Segmenter(nn.Module):
        backbone: nn.Module

        @nn.compact
        def __call__(self, batch):
            return nn.Dense(2, name="classifier")(self.backbone(batch)[last_map])

    segmenter = Segmenter(Backbone(network, ("classifier",), features_only=True))
    inputs = input_shapes(preprocessing_from_config(config))
    logits, variables = jax.eval_shape(segmenter.init_with_output, jax.random.key(0), inputs)
    assert logits.ndim == 4 and variables["params"].keys() == {"backbone", "classifier"}
    assert variables["params"]["backbone"].keys() & {last_map, "classifier"} == {last_map}


def test_forward_and_reverse_derivatives_of_float_coefficients_agree(created):
    network, variables, batch = created
    y = batch["y"].astype("f4")
    direction = np.random.default_rng(0).standard_normal(y.shape, "f4")

    def logit(y):
        return network.apply(variables, batch | {"y": y})[0, 0]

    both = jax.jit(lambda y: (jax.jvp(logit, (y,), (direction,))[1], jax.grad(logit)(y)))
    slope, gradient = both(y)
    assert slope != 0 and slope == pytest.approx(np.vdot(gradient, direction), rel=1e-3)


def test_init_can_be_mapped_over_seeds(created):
    network, _, batch = created
    kernel = jax.vmap(lambda key: network.init(key, batch)["params"]["classifier"]["kernel"])
    first, again, other = jax.jit(kernel)(jax.vmap(jax.random.key)(np.array([1, 1, 2])))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_config_gives_random_weights_that_run_on_sharded_arrays(tmp_path):
    (tmp_path / "narrow.py").write_text(
        "from dct_flax.config import load_config\n"
        "sizes = {'variant.width': 0.125, 'variant.depth': 0.1, 'crop_size': 32}\n"
        "get_config = lambda: load_config(None, sizes)"
    )
    script = """
import sys, jax, numpy as np, dct_flax
from input_pipeline.batches import make_batch
from tests.colour_task import shade
network, variables, preprocessing = dct_flax.create_model(sys.argv[1], num_classes=4)
batch, apply = make_batch([shade(0), shade(1)], preprocessing), jax.jit(network.apply)
by_rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
logits = apply(variables, jax.device_put(batch, by_rows))
assert [shard.data.shape for shard in logits.addressable_shards] == [(1, 4)] * 2
np.testing.assert_allclose(logits, apply(variables, batch), rtol=1e-3, atol=1e-4)
"""
    process = start_python(script, tmp_path / "narrow.py", devices=2)
    output, _ = process.communicate()
    assert process.returncode == 0, output
