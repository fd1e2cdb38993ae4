"""Named lists of arrays, in and out of Orbax."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.arrays import bits_of, total_bytes
from .._core.checksums import checksum, is_readable
from .._core.errors import import_extra
from .._core.muting import muted
from .._core.placement import Placement

Named: TypeAlias = Sequence[tuple[str, Array]]
"""The arrays of one section, such as the model or the optimizer, each with its path."""
Index: TypeAlias = dict[str, list[dict[str, Any]]]
"""For each section, each array's name, dtype and shape, and where it is."""
Places: TypeAlias = Sequence[Array | jax.ShapeDtypeStruct] | None
"""Arrays or types with the shardings that a section is to get, or `None` for host memory."""

# Orbax takes a millisecond or two for each array, so the small ones share a single one.
_PACKED, _PACKED_BYTES = "packed", 1 << 18
_KEY_KINDS = {
    "key<fry>": ("threefry2x32", 2),
    "key<rbg>": ("rbg", 4),
    "key<urbg>": ("unsafe_rbg", 4),
}


def _trains_alone(placement: Placement) -> bool:
    """Whether this is one of several processes, with a run that the others take no part in."""
    return jax.process_count() > 1 and not placement.spans_processes


def _checkpointer(placement: Placement) -> tuple[Any, Any]:
    """The Orbax module, which is imported only now, and a checkpointer for these devices."""
    orbax = import_extra("orbax.checkpoint", "checkpoint")
    options = {}
    if _trains_alone(placement):
        me = jax.process_index()
        alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        options = {"multiprocessing_options": alone}
    types = orbax.type_handlers
    registry = types.create_type_handler_registry(
        (np.ndarray, types.NumpyHandler(deepcopy_host_arrays=False)),  # Nothing else writes them.
        (jax.Array, types.ArrayHandler()),
    )
    # With OCDBT, Orbax takes the path for a pattern, and under `run[1]` saves nothing readable.
    handler = orbax.PyTreeCheckpointHandler(
        use_ocdbt=False, use_compression=False, type_handler_registry=registry, **options
    )
    return orbax, orbax.Checkpointer(handler, **options)


def described(name: str, array: Any) -> dict[str, Any]:
    """An array's entry in the `Index`, without where it is."""
    return {"name": name, "dtype": str(array.dtype), "shape": list(array.shape)}


def checksum_if_readable(arrays: Sequence[Array]) -> int | None:
    """The checksum of the arrays, or `None` where other processes hold some of them."""
    return checksum(arrays) if all(map(is_readable, arrays)) else None


def write_arrays(path: Path, sections: Mapping[str, Named], placement: Placement) -> Index:
    """Saves the arrays, and returns when they are written.

    Args:
        path: A folder that does not exist yet.
        sections: The arrays of each section.
        placement: Where they are. Every process that it spans must make this call.

    Returns:
        The index that `read_arrays` needs. A large array's entry has its name in Orbax under
        `"array"`, and a small one's has its `"offset"` in the bytes that the small ones share.
    """
    index: Index = {section: [] for section in sections}
    stored, packed, offset = {}, [np.zeros(1, np.uint8)], 1  # Orbax refuses an empty array.
    for section, named in sections.items():
        for i, (name, array) in enumerate(named):
            entry, bits = described(name, array), bits_of(array)
            if not bits.size or (is_readable(bits) and total_bytes(bits) <= _PACKED_BYTES):
                entry["offset"] = offset
                packed.append(np.frombuffer(np.asarray(bits).tobytes(), np.uint8))
                offset += packed[-1].size
            else:
                entry["array"] = f"{section}_{i}"
                # Among several processes, Orbax refuses JAX arrays that are one's own.
                stored[entry["array"]] = np.asarray(bits) if _trains_alone(placement) else bits
            index[section].append(entry)
    orbax, checkpointer = _checkpointer(placement)
    # Orbax warns that it found no OCDBT files, though it was told to write none.
    with checkpointer, muted("absl", "Skipping merge of OCDBT"):
        item = stored | {_PACKED: np.concatenate(packed)}
        checkpointer.save(path.absolute(), args=orbax.args.PyTreeSave(item))
    return index


def read_arrays(
    path: Path, index: Index, places: Mapping[str, Places], placement: Placement
) -> dict[str, list[Any]]:
    """Loads some sections, onto however many devices there are now.

    Args:
        path: The folder that `write_arrays` wrote.
        index: What it returned.
        places: Where each section to load goes. The caller has checked it against the index.
        placement: The devices of this run.
    """
    orbax, checkpointer = _checkpointer(placement)
    pairs = {
        section: list(zip(index[section], own or [None] * len(index[section]), strict=True))
        for section, own in places.items()
    }
    on_host = orbax.RestoreArgs(restore_type=np.ndarray)
    wanted = {_PACKED: on_host}
    for entry, like in itertools.chain(*pairs.values()):
        if "array" in entry and like is None:
            wanted[entry["array"]] = on_host
        elif "array" in entry and like is not None:
            sharding = like.sharding or placement.put(np.int32(0)).sharding
            wanted[entry["array"]] = orbax.ArrayRestoreArgs(sharding=sharding)
    with checkpointer:
        restore = orbax.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
        stored = checkpointer.restore(path.absolute(), args=restore)

    def array(entry: Mapping[str, Any], like: Any) -> Any:
        bits, key_impl = _stored_type(entry)
        if "array" in entry:
            found: Any = stored[entry["array"]]
        else:
            flat = np.frombuffer(stored[_PACKED], bits.dtype, bits.size, entry["offset"])
            found = flat.reshape(bits.shape).copy()
            if like is not None:
                found = placement.put(found, like.sharding if placement.mesh else None)
        return found if key_impl is None else jax.random.wrap_key_data(found, impl=key_impl)

    return {section: [array(*pair) for pair in found] for section, found in pairs.items()}


def _stored_type(entry: Mapping[str, Any]) -> tuple[jax.ShapeDtypeStruct, str | None]:
    """For a typed PRNG key, the type of its integers and the name of its generator."""
    if entry["dtype"] not in _KEY_KINDS:
        return jax.ShapeDtypeStruct(entry["shape"], jnp.dtype(entry["dtype"])), None
    impl, words = _KEY_KINDS[entry["dtype"]]
    return jax.ShapeDtypeStruct((*entry["shape"], words), np.uint32), impl
