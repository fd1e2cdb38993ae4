"""Where arrays live: on one device, or on a mesh that may span processes."""

import contextlib
import dataclasses
import functools
from typing import Any, Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, PyTree

from .arrays import bits_of, from_bits, is_key
from .cluster import Cluster, Processes
from .errors import SetupError


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh | None = None
    axis: str | None = None  # The one that batches are split over.
    fsdp: bool = False
    replicated: Sharding | None = None  # `None` is JAX's default device.

    @classmethod
    def of(cls, mesh: Mesh | Literal["all"] | None, fsdp: bool, model: PyTree) -> "Placement":
        placed = [x for x in jax.tree.leaves(model) if isinstance(x, jax.Array) and x.committed]
        own = next((x.sharding.mesh for x in placed if _is_on_mesh(x)), None)  # pyright: ignore[reportAttributeAccessIssue]
        if mesh == "all":
            covers_all = own is not None and own.size == jax.device_count()
            mesh = own if covers_all else Mesh(np.array(jax.devices()), ("data",))
        if (chosen := mesh or own) is None:
            is_elsewhere = placed and placed[0].devices() != set(cls().devices)
            return cls(replicated=placed[0].sharding if is_elsewhere else None)
        if 1 < len({device.process_index for device in chosen.devices.flat}) < jax.process_count():
            raise SetupError("A mesh must hold devices of every process, or of one alone.")
        # Unless mesh= asks for it, an axis that the model is split over does not split batches.
        axis = "data" if "data" in chosen.axis_names else mesh and chosen.axis_names[0]
        # An ordinary `vmap` over a sharded batch fails on Explicit axes, and works on Auto ones.
        auto = Mesh(chosen.devices, chosen.axis_names)
        return cls(auto, axis, fsdp, NamedSharding(auto, PartitionSpec()))

    @property
    def ways(self) -> int:
        """How many parts a batch is split into."""
        return 1 if self.mesh is None or self.axis is None else self.mesh.shape[self.axis]

    @property
    def spans_processes(self) -> bool:
        return self.mesh is not None and self.mesh.is_multi_process

    @functools.cached_property
    def cluster(self) -> Cluster:
        """The processes whose devices these are."""
        return Processes() if self.spans_processes else Cluster()

    @functools.cached_property
    def devices(self) -> tuple[Any, ...]:
        if self.mesh is not None:
            return tuple(self.mesh.devices.flat)
        with jax.ensure_compile_time_eval():
            return tuple((self.replicated or jax.device_put(np.int32(0)).sharding).device_set)

    @property
    def platform(self) -> str:
        return self.devices[0].platform

    @property
    def has_own_memory(self) -> bool:
        return self.platform != "cpu"

    def tracing(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def split(self, dimension: int) -> Sharding | None:
        if self.mesh is None:
            return self.replicated
        return NamedSharding(self.mesh, PartitionSpec(*[None] * dimension, self.axis))

    def put(self, array: Any, sharding: Sharding | None = None) -> Array:
        """Places an array that every process holds whole; by default, on every device."""
        sharding = sharding or self.replicated
        if sharding is None or not (self.spans_processes and _is_local(array)):
            return jax.device_put(array, sharding)
        host = np.asarray(bits_of(array))
        return from_bits(
            jax.make_array_from_callback(host.shape, sharding, host.__getitem__), array
        )

    def put_like(self, value: Any, like: Array) -> Array:
        sharding = like.sharding if self.mesh else None
        return self.put(np.array(value, like.dtype), sharding)

    def offloaded(self, tree: PyTree, into: PyTree = None) -> PyTree:
        """Copies in host memory, new or that of `into`. `restored` brings them back."""

        def copied(array: Array, buffer: np.ndarray | None = None) -> Any:
            if is_key(array) or not _is_local(array):
                return copy_on_device(array)
            if buffer is None:
                return np.array(array)
            np.copyto(buffer, array)
            return buffer

        return jax.tree.map(copied, tree) if into is None else jax.tree.map(copied, tree, into)

    def restored(self, tree: PyTree, like: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, other: self.put_like(x, other) if isinstance(x, np.ndarray) else x, tree, like
        )

    def put_parameter(self, array: Any) -> Array:
        return self.put(array, self.parameter_sharding(array))

    def parameter_sharding(self, array: Any) -> Sharding | None:
        """The sharding that an array has. With `fsdp`, its largest free dimension is split too."""
        if self.mesh is None:
            return self.replicated
        spec = [*array.sharding.spec] if _is_on_mesh(array) else []
        spec += [None] * (array.ndim - len(spec))
        used = set(jax.tree.leaves(spec))
        if unknown := used - set(self.mesh.axis_names):
            raise SetupError(f"The model is sharded over {min(unknown)!r}, which mesh= lacks.")
        free = [i for i, size in enumerate(array.shape) if not spec[i] and size % self.ways == 0]
        if self.fsdp and free and self.axis not in used:
            spec[max(free, key=array.shape.__getitem__)] = self.axis
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def share(self, rows: int) -> np.ndarray | slice:
        """The rows of a batch that this process's devices hold."""
        sharding = self.split(0)
        if sharding is None or not self.spans_processes:
            return slice(None)
        held = sharding.addressable_devices_indices_map((rows,)).values()
        return np.unique([np.arange(rows)[index] for index in held])

    @property
    def local_ways(self) -> int:
        return len(np.arange(self.ways)[self.share(self.ways)])


def copy_on_device(array: Array) -> Array:
    """`device_put` compiles nothing, but aliases keys and refuses arrays that span processes."""
    is_plain = _is_local(array) and not is_key(array)
    return jax.device_put(array, may_alias=False) if is_plain else array.copy()


def _is_on_mesh(array: Any) -> bool:
    sharding = getattr(array, "sharding", None)
    return isinstance(sharding, NamedSharding) and sharding.num_devices > 1


def _is_local(array: Any) -> bool:
    return not isinstance(array, jax.Array) or array.is_fully_addressable
