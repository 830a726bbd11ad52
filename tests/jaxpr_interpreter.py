"""Evaluates a JAX function one equation at a time, for tests that call a large program once.

XLA compiles a kernel for each fusion of elementwise operations, which takes seconds for a network.
Here NumPy computes those. All other primitives, such as convolutions and calls of the CPU kernels,
run in JAX, which compiles each once for its shapes.
"""

import jax
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

_UFUNCS = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "convert_element_type": np.asarray,  # Each result is cast to its dtype.
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "ge": np.greater_equal,
    "gt": np.greater,
    "log": np.log,
    "logistic": lambda x: np.exp(-np.logaddexp(0, -x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda index, *cases: np.choose(index, cases),
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
}
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def interpret(function):
    """Like `jax.jit`, for arguments whose shapes never change. The results are NumPy arrays."""
    traced = []

    def call(*arguments):
        if not traced:
            program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
            jaxpr, _ = dce_jaxpr(program.jaxpr, [True] * len(program.out_avals), instantiate=True)
            traced.extend([jaxpr, program.consts, jax.tree.structure(shapes)])
        jaxpr, constants, treedef = traced
        outputs = _evaluate_jaxpr(jaxpr, constants, jax.tree.leaves(arguments))
        return treedef.unflatten(outputs)

    return call


def _evaluate_jaxpr(jaxpr, constants, inputs):
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        outputs = _evaluate_equation(equation, read(equation.invars))
        if not isinstance(outputs, list | tuple):
            outputs = [outputs]
        for variable, output in zip(equation.outvars, outputs, strict=True):
            is_key = jax.dtypes.issubdtype(variable.aval.dtype, jax.dtypes.prng_key)
            values[variable] = output if is_key else np.asarray(output, variable.aval.dtype)
            assert values[variable].shape == variable.aval.shape, equation
    return read(jaxpr.outvars)


def _evaluate_equation(equation, inputs):
    name, params, x = equation.primitive.name, equation.params, next(iter(inputs), None)
    if name in _CALLS:
        program = params[_CALLS[name]]
        return _evaluate_jaxpr(program.jaxpr, program.consts, inputs)
    if name in _UFUNCS:
        return _UFUNCS[name](*inputs)
    match name:
        case "broadcast_in_dim" if not isinstance(x, jax.Array):
            axes = set(range(len(params["shape"]))) - set(params["broadcast_dimensions"])
            return np.broadcast_to(np.expand_dims(x, tuple(axes)), params["shape"])
        case "concatenate":
            return np.concatenate(inputs, params["dimension"])
        case "integer_pow":
            return x ** params["y"]
        case "pad" if all(min(pad) == pad[2] == 0 for pad in params["padding_config"]):
            widths = [pad[:2] for pad in params["padding_config"]]
            return np.pad(x, widths, constant_values=inputs[1])
        case "pure_callback":
            return params["callback"](*inputs)
        case "reduce_sum":
            return np.sum(x, params["axes"])
        case "reshape" | "squeeze" if not params.get("dimensions") or name == "squeeze":
            return x.reshape(equation.outvars[0].aval.shape)
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return x[*map(slice, params["start_indices"], params["limit_indices"], strides)]
        case "split":
            return np.split(x, np.cumsum(params["sizes"][:-1]), params["axis"])
        case "stack":
            return np.stack(inputs, params["axis"])
        case "transpose":
            return x.transpose(params["permutation"])
        case "unstack":
            return np.unstack(x, axis=params["axis"])
    return equation.primitive.bind(*inputs, **params)
