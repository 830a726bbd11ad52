"""MobileNetV3 and EfficientNet with timm's weights, and fronts for them."""

import re

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import load_file

import dct_flax
from dct_flax.models.build import build_model
from dct_flax.pretrained.catalog import PRETRAINED
from dct_flax.pretrained.hub import find_weights
from dct_flax.pretrained.loading import open_model
from dct_flax.pretrained.torch_names import renames
from input_pipeline.batches import make_batch
from input_pipeline.errors import UserError
from tests.dct_flax.inference.test_graph import random_case, tiny
from tests.pictures import encode, picture
from tests.teachers import normalized, write_teacher


def torch_logits(tensors, x, is_mobilenet):
    """Both networks, straight from the tensors' names and shapes."""
    torch = pytest.importorskip("torch")
    f = torch.nn.functional
    tensors = {name: torch.from_numpy(array) for name, array in tensors.items()}
    smooth = f.hardswish if is_mobilenet else f.silu

    def layer(x, conv, norm=None, stride=1):
        weight, bias = tensors[f"{conv}.weight"], tensors.get(f"{conv}.bias")
        x = f.conv2d(
            x, weight, bias, stride, weight.shape[-1] // 2, 1, x.shape[1] // weight.shape[1]
        )
        names = ("running_mean", "running_var", "weight", "bias")
        return f.batch_norm(x, *(tensors[f"{norm}.{name}"] for name in names)) if norm else x

    x = smooth(layer(torch.from_numpy(x).float(), "conv_stem", "bn1", 2))
    for block in sorted({name[:10] for name in tensors if ".conv_dw." in name}):
        group, norms = int(block[7]), (f"{block}.bn{n}" for n in (1, 2, 3))
        stride = 2 if block.endswith(".0") and group in (1, 2, 3, 5) else 1
        activate = f.relu if is_mobilenet and group < 3 else smooth
        y = activate(layer(x, f"{block}.conv_pw", next(norms))) if group else x
        y = activate(layer(y, f"{block}.conv_dw", next(norms), stride))
        if f"{block}.se.conv_reduce.weight" in tensors:
            squeezed = layer(y.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce")
            gate = layer((f.relu if is_mobilenet else f.silu)(squeezed), f"{block}.se.conv_expand")
            y = y * (f.hardsigmoid if is_mobilenet else f.sigmoid)(gate)
        y = layer(y, f"{block}.conv_pwl" if group else f"{block}.conv_pw", next(norms))
        x = x + y if x.shape == y.shape else y
    if is_mobilenet:
        x = smooth(layer(x, "blocks.6.0.conv", "blocks.6.0.bn1")).mean((2, 3), keepdim=True)
    x = smooth(layer(x, "conv_head", None if is_mobilenet else "bn2")).mean((2, 3))
    return f.linear(x, tensors["classifier.weight"], tensors["classifier.bias"]).softmax(1).numpy()


@pytest.mark.usefixtures("real_weights")
@pytest.mark.parametrize("name", ["mobilenetv3_large", "efficientnet_b0"])
def test_the_real_weights_match_pytorch(name):
    model, photos = dct_flax.load(name), [encode(picture(240, 300, noise=20))]
    x = normalized(make_batch(photos, model.preprocessing)["image"])
    tensors = load_file(find_weights(PRETRAINED[name].teacher))
    expected = torch_logits(tensors, x, name == "mobilenetv3_large")
    np.testing.assert_allclose(np.log(model.predict(photos)), np.log(expected), atol=1e-3)


def write_narrow_mobilenet(folder):
    variant, preprocessing = tiny("mobilenetv3_large")
    variables, _, _ = random_case(build_model(variant, 10), preprocessing)
    tensors = {}
    for path, array in flatten_dict(variables).items():
        name = ".".join(path[1:])
        for pattern, replacement in renames(variant).items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = (array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T).copy()
    return write_teacher(folder, tensors)


@pytest.fixture(scope="module")
def narrow_teacher(tmp_path_factory):
    return write_narrow_mobilenet(tmp_path_factory.mktemp("mobilenet"))


def test_weights_of_another_family_are_refused(narrow_teacher):
    for name in ("dct_resnet50", "efficientnet_b0"):
        with pytest.raises(UserError, match="holds mobilenetv3_large"):
            open_model(f"{name}:{narrow_teacher}")


def test_transfer_fits_a_front(run, narrow_teacher, data, tmp_path):
    settings = {"transfer.teacher": narrow_teacher, "transfer.crop_size": 32, "num_steps": 1}
    settings |= {"resize_size": 40, "crop_size": 32, "log_every_steps": 1}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    flags += ["--config=mobilenetv3_large_front", f"--data={data}", f"--workdir={tmp_path}"]
    result = run("transfer", *flags)
    assert np.isfinite([result["loss"], result["divergence"]]).all()
    fitted, teacher = open_model(tmp_path), open_model(f"mobilenetv3_large:{narrow_teacher}")
    assert fitted.preprocessing.output == "dct"
    heads = (model.variables["params"]["head"] for model in (fitted, teacher))
    jax.tree.map(np.testing.assert_array_equal, *heads)
