"""`forward` as StableHLO, and the weights as safetensors."""

import collections
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array, PyTree

from ._arrays import bits_of, from_bits
from ._data.batches import Form, flatten_batch, in_jax_dtypes
from ._errors import SetupError, import_extra
from ._snapshot import Snapshot
from ._step.fused import EVALUATION_KEYS, keys_from
from ._step.inference import infer, predictions
from ._step.task import Task


def export(task: Task, snapshot: Snapshot, path: str | os.PathLike[str], batch: PyTree) -> None:
    safetensors = import_extra("safetensors.numpy", "export")
    import_extra("flatbuffers", "export")
    state = snapshot.state._replace(optimizer=[])
    context = task.with_device_values(snapshot.progress.device_values)
    state, context = jax.tree.map(_on_one_device, (state, context))
    pairs = zip(context.device, task.fields.types, strict=True)
    device = [jnp.asarray(x.item()) if kind.weak_type and not x.ndim else x for x, kind in pairs]
    context = context._replace(device=device)

    def forward(batch: PyTree) -> PyTree:
        key, step = keys_from(context, EVALUATION_KEYS, 0, 1)[0], jnp.int32(snapshot.progress.step)
        return predictions(task, infer(task, state, context, batch, key, step), None)

    inputs = _with_any_batch_size(in_jax_dtypes(flatten_batch(batch)[0]))
    exporter = jax.export.export(task.around_hooks(forward, portable=True), platforms=_platforms())
    program = exporter(inputs).serialize()

    arrays = [*task.averaged_params(state), *context.frozen, *state.layer_state]
    names = [*task.model.names, *(f"layer_state.{name}" for name in task.layer_state.names)]
    # safetensors writes an array's memory as it lies, which scrambles a transposed one.
    weights = {n: np.array(bits_of(x), order="C") for n, x in zip(names, arrays, strict=True)}
    if task.placement.writes:
        folder = Path(path).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "forward.stablehlo").write_bytes(program)
        safetensors.save_file(weights, folder / "weights.safetensors")


def _platforms() -> list[str]:
    return list(dict.fromkeys([jax.export.default_export_platform(), "cpu"]))


def _with_any_batch_size(form: Form) -> PyTree:
    """Where the arrays share no leading size, the most common one is taken for the batch's."""
    sizes = collections.Counter(leaf.shape[0] for leaf in form.leaves if leaf.shape)
    if not sizes:
        raise SetupError("export needs an example batch that holds an array with a batch axis.")
    ((rows, _),) = sizes.most_common(1)
    symbolic = jax.export.symbolic_shape("rows")

    def described(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (*symbolic, *shape[1:]) if shape[:1] == (rows,) else shape, dtype
        )

    return form.structure.unflatten(described(leaf.shape, leaf.dtype) for leaf in form.leaves)


def _on_one_device(array: Array) -> Array:
    if len(array.sharding.device_set) == 1:
        return array
    bits = bits_of(array)
    if not array.is_fully_addressable:
        bits = multihost_utils.process_allgather(bits, tiled=True)
    return from_bits(jnp.asarray(np.asarray(bits)), array)
