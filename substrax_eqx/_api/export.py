"""`forward` as StableHLO, and the weights as safetensors."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, PyTree

from .._compile.jaxprs import calls_host, equations
from .._core.arrays import bits_of, from_bits
from .._core.errors import SetupError, import_extra
from .._core.files import local_path, write_atomically
from .._core.trees import plain_path
from .._data.batches import Form, flatten_batch, in_jax_dtypes, own_batch
from .._data.unread import Unread
from .._step.inference import infer, predictions
from .._step.inputs import EVALUATION_KEYS, keys_from
from .._step.state import Context, Weights
from .._step.task import Task

Arrays: TypeAlias = list[Any]
Forward: TypeAlias = Callable[[Arrays], PyTree]

_PROGRAM_FILE = "forward.stablehlo"
_WEIGHTS_FILE = "weights.safetensors"

# An earlier export is known by the name of its function and by the metadata of its weights.
_FUNCTION_NAME = "substrax_forward"
_UNMARKED_FUNCTION_NAME = "hooks"  # Version 0.1 wrote this one, and weights without metadata.
_METADATA = {"exported_by": "substrax_eqx"}


def export(
    task: Task,
    state: Weights,
    context: Context,
    step: int,
    path: str | os.PathLike[str],
    batch: PyTree,
    is_trained_only: bool,
) -> None:
    """Writes both files into the folder `path`, or if it fails leaves the earlier pair.

    Raises:
        SetupError: `path` is a URL or holds another tool's file of either name, or `forward`
            cannot be exported.
    """
    folder = local_path(path, "The path of export")
    safetensors = import_extra("safetensors.numpy", "export")
    import_extra("flatbuffers", "export")
    with task.placement.cluster.together():
        if task.placement.cluster.is_leader:
            _refuse_foreign_files(folder)
    state, context = jax.tree.map(_on_one_device, (state, context))
    context = context._replace(device=list(map(_as_declared, context.device, task.fields.types)))

    files = {
        folder / _WEIGHTS_FILE: safetensors.save(
            _by_name(task, state, context, is_trained_only), metadata=_METADATA
        )
    }
    if batch is not None or not is_trained_only:
        # It goes second: unmarked weights are recognised only beside their own program.
        files[folder / _PROGRAM_FILE] = _program(task, state, context, step, batch)
    elif (folder / _PROGRAM_FILE).exists():
        raise SetupError(
            f"{folder} holds an earlier export's program, which these weights would not match. "
            "Pass an example batch, or export to another folder."
        )
    if task.placement.cluster.is_leader:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(files)


def _program(task: Task, state: Weights, context: Context, step: int, batch: PyTree) -> bytearray:
    form, example = flatten_batch(batch)
    example = own_batch(form, example)
    form = in_jax_dtypes(form)

    def forward(arrays: Arrays) -> PyTree:
        key = keys_from(context, EVALUATION_KEYS, 0, 1)[0]
        call = infer(task, state, context, form.batch(arrays), key, jnp.int32(step))
        return _plain(predictions(task, call, None))

    return _serialized(task, forward, form, example)


def _by_name(
    task: Task, state: Weights, context: Context, is_trained_only: bool
) -> dict[str, np.ndarray]:
    model = state.params if is_trained_only else [*state.params, *context.frozen]
    named = dict(zip(task.model.names, model, strict=False))
    for name, array in zip(task.layer_state.names, state.layer_state, strict=True):
        named[f"layer_state.{name}"] = array
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    return {name: np.array(bits_of(array), order="C") for name, array in named.items()}


def _refuse_foreign_files(folder: Path) -> None:
    """Raises `SetupError` unless the files that would be replaced are an earlier export's."""
    program = folder / _PROGRAM_FILE
    weights = folder / _WEIGHTS_FILE
    function_name = _function_name(program)
    metadata = _metadata(weights)
    is_unmarked_pair = function_name == _UNMARKED_FUNCTION_NAME and metadata == {}
    is_ours = {
        program: function_name in (_FUNCTION_NAME, _UNMARKED_FUNCTION_NAME),
        weights: metadata == _METADATA or is_unmarked_pair,
    }
    for path in is_ours:
        if path.is_symlink() or (path.exists() and not is_ours[path]):
            raise SetupError(
                f"{path} is not a file of an earlier export, and would be overwritten. Move it, "
                "or export to another folder."
            )


def _function_name(program: Path) -> str | None:
    """`None` unless the file is a serialized `jax.export` program."""
    try:
        return jax.export.deserialize(bytearray(program.read_bytes())).fun_name
    except Exception:  # Arbitrary bytes can fail in any way.
        return None


def _metadata(weights: Path) -> dict[str, str] | None:
    """`None` unless the file is in the safetensors format."""
    safetensors = import_extra("safetensors", "export")
    try:
        with safetensors.safe_open(weights, "numpy") as file:
            return file.metadata() or {}
    except (OSError, safetensors.SafetensorError):
        return None


def _as_declared(value: Array, declared: jax.ShapeDtypeStruct) -> Array:
    """A Device value with its weak type back, so that it promotes as it does in training."""
    if declared.weak_type and not value.ndim:
        return jnp.asarray(value.item())
    return value


def _serialized(task: Task, forward: Forward, form: Form, example: Arrays) -> bytearray:
    """`forward` as a `jax.export` program that takes a batch of any size."""
    traced, outputs = jax.make_jaxpr(forward, return_shape=True)(example)
    if calls_host(equations(traced.jaxpr)):
        raise SetupError(
            "forward() calls back into Python, which an exported program cannot. Take out "
            "jax.debug calls. For eqx.error_if and diffrax, export with EQX_ON_ERROR=nan set."
        )
    batched = _batch_axes(example, outputs)
    rows = jax.export.symbolic_shape("rows")
    types = []
    for array, axis in zip(example, batched, strict=True):
        shape = array.shape
        if axis == 0:
            shape = (*rows, *shape[1:])
        types.append(jax.ShapeDtypeStruct(shape, array.dtype))
    try:
        jax.eval_shape(forward, types)
    except Exception as error:  # It traced at the example's size, so the open size is the cause.
        forward = _row_by_row(forward, batched, example, error)

    order, structure = jax.tree.flatten(_plain(form.structure.unflatten(range(len(types)))))

    def program(batch: PyTree) -> PyTree:
        arrays = dict(zip(order, jax.tree.leaves(batch), strict=True))
        return forward([arrays[i] for i in range(len(order))])

    platforms = list(dict.fromkeys([jax.export.default_export_platform(), "cpu"]))
    inputs = structure.unflatten(types[i] for i in order)
    # Autocast comes last, so that its rounding plays no part in the check of `_row_by_row`.
    jitted = task.around_hooks(program, portable=True)

    def named(batch: PyTree) -> PyTree:
        return jitted(batch)

    named.__name__ = _FUNCTION_NAME
    return jax.export.export(jax.jit(named), platforms=platforms)(inputs).serialize()


def _batch_axes(example: Arrays, outputs: PyTree) -> list[int | None]:
    """Of several leading sizes, the batch's is one that the outputs have, then the most common."""
    sizes = [len(x) for x in example if x.ndim]
    if not sizes:
        raise SetupError("export needs an example batch that holds an array with a batch axis.")
    returned = {x.shape[0] for x in jax.tree.leaves(outputs) if x.shape}
    rows = max(sizes, key=lambda size: (size in returned, sizes.count(size)))
    return [0 if x.shape[:1] == (rows,) else None for x in example]


def _row_by_row(
    forward: Forward, axes: list[int | None], example: Arrays, cause: Exception
) -> Forward:
    """`forward` mapped over batches of one, if the example shows that this changes nothing.

    JAX cannot trace `len(x)` at an open batch size, and most Equinox code that splits a key has it.
    """

    def of_row(arrays: Arrays) -> PyTree:
        batch = [x if axis is None else x[None] for x, axis in zip(arrays, axes, strict=True)]
        return jax.tree.map(lambda y: y.squeeze(0), forward(batch))

    def are_close(a: Array, b: Array) -> bool:
        scale = np.abs(np.nan_to_num(np.asarray(a, complex))).max(initial=0)
        return a.shape == b.shape and bool(jnp.allclose(a, b, 0, 1e-5 * scale, equal_nan=True))

    mapped = jax.vmap(of_row, (axes,))
    varies = any(axis == 0 and (x != x[:1]).any() for x, axis in zip(example, axes, strict=True))
    with contextlib.suppress(TypeError, ValueError), jax.default_matmul_precision("highest"):
        both = jax.jit(lambda arrays: (forward(arrays), mapped(arrays)))
        if varies and jax.tree.all(jax.tree.map(are_close, *both(example))):
            return mapped
    unproved = "the example's rows are all alike"
    if varies:
        unproved = "its rows depend on each other or on key"
    raise SetupError(
        f"forward() needs the batch size as a Python int, and {unproved}, so it cannot be mapped "
        "over single rows instead. Write x.shape[0] for len(x), and do not branch on it."
    ) from cause


def _plain(tree: PyTree) -> PyTree:
    """Named tuples and other classes become dicts, as the process that loads does not know them."""
    if isinstance(tree, Unread):
        return None
    if type(tree) in (list, tuple):
        return type(tree)(map(_plain, tree))
    if tree is None or jax.tree_util.all_leaves([tree]):
        return tree
    children = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree)
    return {str(plain_path(path)[0]): _plain(child) for path, child in children}


def _on_one_device(array: Array) -> Array:
    """The whole array, gathered from every device and process that holds a part."""
    if len(array.sharding.device_set) == 1:
        return array
    bits = bits_of(array)
    if not array.is_fully_addressable:
        bits = multihost_utils.process_allgather(bits, tiled=True)
    return from_bits(jnp.asarray(np.asarray(bits)), array)
