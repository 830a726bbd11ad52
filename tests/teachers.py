"""A tiny ResNet-50 with random weights, saved as timm saves one, and its logits by NumPy."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, BLOCKS = 8, (1, 2, 2, 1)
CLASS_NAMES = tuple("abcdefghij")


def teacher_tensors(seed=0):
    random, tensors = np.random.default_rng(seed), {}

    def layer(conv, norm, inputs, outputs, size):
        shape = (outputs, inputs, size, size)
        tensors[f"{conv}.weight"] = random.normal(0, (inputs * size**2) ** -0.5, shape)
        for name in ("weight", "running_var"):
            tensors[f"{norm}.{name}"] = random.uniform(0.6, 1.4, outputs)
        for name in ("bias", "running_mean"):
            tensors[f"{norm}.{name}"] = random.normal(0, 0.2, outputs)
        tensors[f"{norm}.num_batches_tracked"] = np.array(1)

    layer("conv1", "bn1", 3, WIDTH, 7)
    channels = WIDTH
    for stage, blocks in enumerate(BLOCKS):
        width = WIDTH * 2**stage
        for index in range(blocks):
            block = f"layer{stage + 1}.{index}"
            layer(f"{block}.conv1", f"{block}.bn1", channels, width, 1)
            layer(f"{block}.conv2", f"{block}.bn2", width, width, 3)
            layer(f"{block}.conv3", f"{block}.bn3", width, 4 * width, 1)
            if index == 0:
                layer(f"{block}.downsample.0", f"{block}.downsample.1", channels, 4 * width, 1)
            channels = 4 * width
    tensors["fc.weight"] = random.normal(0, channels**-0.5, (len(CLASS_NAMES), channels))
    tensors["fc.bias"] = random.normal(0, 0.1, len(CLASS_NAMES))
    return {name: array.astype("f4") if array.ndim else array for name, array in tensors.items()}


def write_teacher(folder, tensors=None):
    """Returns the folder, for --config.transfer.teacher=FOLDER or --model=dct_resnet50:FOLDER."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors or teacher_tensors(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"label_names": CLASS_NAMES}))
    return folder


def normalized(images):
    """From [N, height, width, 3] pixels to what torchvision feeds its models."""
    scaled = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return scaled.transpose(0, 3, 1, 2)


class NumpyFunctional:
    """The four functions of torch.nn.functional that a ResNet needs."""

    @staticmethod
    def _windows(x, size, stride, padding):
        padded = np.pad(x, ((0, 0), (0, 0), (padding, padding), (padding, padding)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (2, 3))
        return windows[:, :, ::stride, ::stride]

    def conv2d(self, x, weight, stride, padding):
        windows = self._windows(x, weight.shape[-1], stride, padding)
        return np.einsum("nihwab,oiab->nohw", windows, weight, optimize=True)

    def max_pool2d(self, x, size, stride, padding):
        return self._windows(x, size, stride, padding).max((4, 5))  # It follows a ReLU.

    def batch_norm(self, x, *vectors):
        mean, variance, weight, bias = (vector[:, None, None] for vector in vectors)
        return (x - mean) / np.sqrt(variance + 1e-5) * weight + bias

    def relu(self, x):
        return np.maximum(x, 0)


def reference_logits(tensors, x, functional):
    """ResNet v1.5, straight from the tensors' names."""

    def layer(x, conv, norm, stride=1):
        weight = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{name}"] for name in names))

    x = functional.max_pool2d(functional.relu(layer(x, "conv1", "bn1", 2)), 3, 2, 1)
    for block in sorted({name[:8] for name in tensors if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y = functional.relu(layer(x, f"{block}.conv1", f"{block}.bn1"))
        y = functional.relu(layer(y, f"{block}.conv2", f"{block}.bn2", stride))
        y = layer(y, f"{block}.conv3", f"{block}.bn3")
        if block.endswith(".0"):
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = functional.relu(x + y)
    return x.mean((2, 3)) @ tensors["fc.weight"].T + tensors["fc.bias"]
