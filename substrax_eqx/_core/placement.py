"""Where arrays live: on one device, or on a mesh that may span processes."""

import contextlib
import dataclasses
import functools
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array, ArrayLike, PyTree

from .arrays import bits_of, from_bits, is_key
from .cluster import Cluster, Processes
from .errors import SetupError
from .trees import Leaf

_BATCH_AXIS = "data"


@dataclasses.dataclass(frozen=True)
class Placement:
    """Decides which devices hold each array of a run, and puts it there.

    Attributes:
        mesh: The devices, or `None` for a run on one device.
        axis: The axis of the mesh that batches are split over, if they are split.
        fsdp: Whether parameters are split over that axis too.
        replicated: The sharding of an array that each device holds whole. `None` is JAX's default
            device.
    """

    mesh: Mesh | None = None
    axis: str | None = None
    fsdp: bool = False
    replicated: Sharding | None = None

    @classmethod
    def of(cls, mesh: Mesh | Literal["all"] | None, fsdp: bool, model: PyTree) -> "Placement":
        """The placement that the settings ask for. Without a mesh, the model stays where it is.

        Args:
            mesh: The setting `mesh`.
            fsdp: The setting `fsdp`.
            model: The user may have placed its arrays already.

        Raises:
            SetupError: The mesh holds devices of several processes, but not of all.
        """
        placed = [x for x in jax.tree.leaves(model) if isinstance(x, jax.Array) and x.committed]
        own_mesh = _mesh_of(placed)
        if mesh == "all":
            mesh = _mesh_of_all_devices(own_mesh)
        chosen = mesh or own_mesh
        if chosen is None:
            if placed and placed[0].devices() != set(cls().devices):
                return cls(replicated=placed[0].sharding)
            return cls()

        processes = {device.process_index for device in chosen.devices.flat}
        if 1 < len(processes) < jax.process_count():
            raise SetupError("A mesh must hold devices of every process, or of one alone.")
        if _BATCH_AXIS in chosen.axis_names:
            axis = _BATCH_AXIS
        elif mesh is not None:
            axis = chosen.axis_names[0]
        else:
            # Unless mesh= asks for it, an axis that the model is split over splits no batch.
            axis = None
        # An ordinary `vmap` over a sharded batch fails on Explicit axes, and works on Auto ones.
        auto = Mesh(chosen.devices, chosen.axis_names)
        return cls(mesh=auto, axis=axis, fsdp=fsdp, replicated=NamedSharding(auto, PartitionSpec()))

    @property
    def ways(self) -> int:
        """How many parts a batch is split into."""
        if self.mesh is None or self.axis is None:
            return 1
        return self.mesh.shape[self.axis]

    @property
    def spans_processes(self) -> bool:
        """Whether other processes hold some of the devices."""
        return self.mesh is not None and self.mesh.is_multi_process

    @functools.cached_property
    def cluster(self) -> Cluster:
        """The processes whose devices these are."""
        if self.spans_processes:
            return Processes()
        return Cluster()

    @functools.cached_property
    def devices(self) -> tuple[jax.Device, ...]:  # pyright: ignore[reportInvalidTypeForm]
        """All devices of the run, in every process."""
        if self.mesh is not None:
            return tuple(self.mesh.devices.flat)
        if self.replicated is not None:
            return tuple(self.replicated.device_set)
        # Placing a number finds the default device however it was chosen, also inside a trace.
        with jax.ensure_compile_time_eval():
            return tuple(jax.device_put(np.int32(0)).sharding.device_set)

    @property
    def platform(self) -> str:
        """JAX's name for the kind of device, such as `"cpu"` or `"gpu"`."""
        return self.devices[0].platform

    @property
    def has_own_memory(self) -> bool:
        """Whether the devices' memory is apart from the host's."""
        return self.platform != "cpu"

    def tracing(self) -> contextlib.AbstractContextManager[object]:
        """The context in which to trace a hook, so that it can name the mesh's axes."""
        if self.mesh is None:
            return contextlib.nullcontext()
        return jax.set_mesh(self.mesh)

    def split(self, dimension: int) -> Sharding | None:
        """The sharding of an array whose rows of a batch lie along this dimension."""
        if self.mesh is None:
            return self.replicated
        whole_dimensions = [None] * dimension
        return NamedSharding(self.mesh, PartitionSpec(*whole_dimensions, self.axis))

    def put(self, array: Leaf, sharding: Sharding | None = None) -> Array:
        """Places an array that every process holds whole; by default, on every device."""
        sharding = sharding or self.replicated
        if sharding is None or not (self.spans_processes and _is_local(array)):
            return jax.device_put(array, sharding)
        # Each process fills its own devices from its own copy, so nothing crosses the network.
        host = np.asarray(bits_of(array))
        bits = jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
        return from_bits(bits, array)

    def put_like(self, value: ArrayLike, like: Array) -> Array:
        """Places a copy of a host value, with the dtype and sharding of `like`."""
        sharding = None
        if self.mesh is not None:
            sharding = like.sharding
        return self.put(np.array(value, like.dtype), sharding)

    def offloaded(self, tree: PyTree, into: PyTree = None) -> PyTree:
        """Copies of the arrays in host memory. `restored` brings them back.

        Args:
            tree: Its keys, and its arrays that span processes, are copied on their devices instead.
            into: An earlier result, whose memory is then overwritten.
        """

        def copied(array: Array, buffer: np.ndarray | None = None) -> Array | np.ndarray:
            if is_key(array) or not _is_local(array):
                return copy_on_device(array)
            if buffer is None:
                return np.array(array)
            np.copyto(buffer, array)
            return buffer

        if into is None:
            return jax.tree.map(copied, tree)
        return jax.tree.map(copied, tree, into)

    def restored(self, tree: PyTree, like: PyTree) -> PyTree:
        """A result of `offloaded` back on the devices, placed as the arrays of `like` are."""

        def placed(array: Array | np.ndarray, other: Array) -> Array:
            if isinstance(array, np.ndarray):
                return self.put_like(array, other)
            return array

        return jax.tree.map(placed, tree, like)

    def put_parameter(self, array: Leaf) -> Array:
        """Places a parameter, or an array that goes with one, by `parameter_sharding`."""
        return self.put(array, self.parameter_sharding(array))

    def parameter_sharding(self, array: Leaf) -> Sharding | None:
        """The sharding that an array has. With `fsdp`, its largest free dimension is split too.

        Args:
            array: An array, or the type of one.

        Raises:
            SetupError: It is split over an axis that the mesh lacks.
        """
        if self.mesh is None:
            return self.replicated
        spec = []  # For each dimension, the axes that it is split over.
        if _is_on_mesh(array):
            spec = list(array.sharding.spec)
        spec += [None] * (array.ndim - len(spec))
        used = set(jax.tree.leaves(spec))
        if unknown := used - set(self.mesh.axis_names):
            raise SetupError(f"The model is sharded over {min(unknown)!r}, which mesh= lacks.")
        free = [i for i, size in enumerate(array.shape) if not spec[i] and size % self.ways == 0]
        if self.fsdp and free and self.axis not in used:
            largest = max(free, key=lambda dimension: array.shape[dimension])
            spec[largest] = self.axis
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
        """How many of a batch's parts this process's devices hold."""
        return len(np.arange(self.ways)[self.share(self.ways)])


def copy_on_device(array: Array) -> Array:
    """A copy with the same sharding, which outlives a donation of the original."""
    # `device_put` compiles nothing, but aliases keys and refuses arrays that span processes.
    if _is_local(array) and not is_key(array):
        return jax.device_put(array, may_alias=False)
    return array.copy()


def _mesh_of(arrays: list[Leaf]) -> Mesh | None:
    """The mesh of the first that lies on one."""
    for array in arrays:
        if _is_on_mesh(array):
            return array.sharding.mesh
    return None


def _mesh_of_all_devices(own_mesh: Mesh | None) -> Mesh:
    """The model's own mesh if that has every device, and otherwise one axis over all of them."""
    if own_mesh is not None and own_mesh.size == jax.device_count():
        return own_mesh
    return Mesh(np.array(jax.devices()), (_BATCH_AXIS,))


def _is_on_mesh(array: object) -> bool:
    sharding = getattr(array, "sharding", None)
    return isinstance(sharding, NamedSharding) and sharding.num_devices > 1


def _is_local(array: object) -> bool:
    """Whether this process holds all of it."""
    return not isinstance(array, jax.Array) or array.is_fully_addressable
