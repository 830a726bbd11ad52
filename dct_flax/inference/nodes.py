"""A growing list of ONNX nodes, and the constants that they read."""

import itertools
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Nodes:
    def __init__(self, prefix: str = "") -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._names = (f"{prefix}{number}" for number in itertools.count())

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are names or constants. Returns the name of the output."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        output = f"{operator}_{next(self._names)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(array, f"constant_{next(self._names)}"))
        return self.constants[-1].name
