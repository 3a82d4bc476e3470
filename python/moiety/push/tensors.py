"""NumPy arrays, PyTorch tensors and DTensor shards, seen as bytes and a place in a whole tensor."""

import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from moiety.errors import Error

Bytes = NDArray[np.uint8]
Shape = tuple[int, ...]

# Safetensors' name and the size, by the name that NumPy and PyTorch share.
_TYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "float4_e2m1fn_x2": ("U8", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
ITEM_SIZES = dict(_TYPES.values())
_SMALL_COPY_BYTES = 128 << 10


class Box(NamedTuple):
    """A block of a tensor."""

    starts: Shape
    sizes: Shape


class Runs(NamedTuple):
    """`number` runs of `size` from `offset`, each `stride` after the one before."""

    offset: int
    size: int
    number: int = 1
    stride: int = 0


@dataclass(slots=True)
class Shard:
    """What this process holds of a tensor, which may be all of it."""

    name: str
    dtype: str
    shape: Shape
    box: Box
    data: Any  # Flat bytes: a NumPy array, or a PyTorch tensor on an accelerator.

    def runs(self, unit: int = 1) -> list[Runs]:
        """Where the elements lie in the whole tensor, with each counted as `unit`."""
        if self.box.sizes == self.shape and len(self.data):
            return [Runs(0, math.prod(self.shape) * unit)]
        return list(_runs(self.shape, self.box, unit)) if all(self.box.sizes) else []

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.data, np.ndarray)

    def on_host(self) -> Bytes:
        data: Bytes = self.data if self.is_on_host else self.data.cpu().numpy()
        return data

    def snapshot(self, to_host: bool) -> "Shard":
        """A copy that later changes to the trainer's tensor leave alone."""
        if self.is_on_host:
            return replace(self, data=self.data.copy())
        return replace(self, data=self.on_host() if to_host else _finished(self.data.clone()))


def whole(name: str, dtype: str, shape: Shape, data: Any) -> Shard:
    return Shard(name, dtype, shape, _all_of(shape), data)


@functools.lru_cache(maxsize=1024)
def _all_of(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def whole_bytes(value: Any) -> int:
    """The size of the whole tensor, which all the ranks that share it agree on; 0 for anything else."""
    if isinstance(value, Shard):
        return math.prod(value.shape) * ITEM_SIZES[value.dtype]
    return int(math.prod(getattr(value, "shape", (0,))) * getattr(getattr(value, "dtype", None), "itemsize", 0))


def copy_bytes(source: Any, target: memoryview) -> None:
    """From part of `Shard.data`. A large copy lets other threads run; for a small one, changing threads costs more."""
    if not isinstance(source, np.ndarray):
        sys.modules["torch"].from_numpy(np.frombuffer(target, np.uint8)).copy_(source)
    elif len(source) < _SMALL_COPY_BYTES:
        target[:] = source.data
    else:
        np.copyto(np.frombuffer(target, np.uint8), source)


def is_pair(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2


def describe_pair(item: Any) -> Shard:
    if not is_pair(item):
        raise Error(f"expected (name, tensor) pairs, but got a {type(item).__name__}")
    return describe(*item)


def describe(name: str, value: Any) -> Shard:
    """Copies only a tensor that is not contiguous."""
    if isinstance(value, Shard):
        return value
    if not isinstance(name, str):
        raise Error(f"a tensor's name must be a string, not {type(name).__name__}")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        try:
            return _describe_torch(torch, name, value)
        except (RuntimeError, TypeError) as error:
            if type(value) in (torch.Tensor, torch.nn.Parameter):
                raise
            kind = type(value).__name__
            raise Error(f"cannot read tensor {name!r}, a {kind}; push a plain tensor in its place: {error}") from error
    if not isinstance(value, np.ndarray):
        raise Error(f"{name!r} is a {type(value).__name__}, not a NumPy array or a PyTorch tensor")
    dtype = _type_name(name, value.dtype)
    data = np.ascontiguousarray(value, value.dtype.newbyteorder("<") if value.dtype.byteorder == ">" else None)
    return whole(name, dtype, value.shape, data.reshape(-1).view(np.uint8))


def _type_name(name: str, dtype: Any) -> str:
    plain = _plain_name(dtype)
    if plain not in _TYPES:
        raise Error(f"tensor {name!r} has the type {plain}, which cannot be pushed")
    return _TYPES[plain][0]


@functools.cache
def _plain_name(dtype: Any) -> str:
    return str(dtype.name if isinstance(dtype, np.dtype) else dtype).removeprefix("torch.")


def _describe_torch(torch: Any, name: str, tensor: Any) -> Shard:
    dtype = _type_name(name, tensor.dtype)
    shape = tuple(tensor.shape)
    tensor, box = tensor.detach(), _all_of(shape)
    if hasattr(tensor, "device_mesh"):
        tensor, box = _local_shard(name, tensor)
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Error(f"tensor {name!r} has no dense values: it is sparse, or on the meta device (offloaded)")
    if tensor.numel() == 0:
        return Shard(name, dtype, shape, box, np.empty(0, np.uint8))
    data = tensor.resolve_neg().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    return Shard(name, dtype, shape, box, data.numpy() if data.is_cpu else _finished(data))


def _finished(data: Any) -> Any:
    """Other threads will read this accelerator's tensor, on other streams."""
    sys.modules["torch"].get_device_module(data.device).current_stream(data.device).synchronize()
    return data


def _local_shard(name: str, tensor: Any) -> tuple[Any, Box]:
    starts, sizes = [0] * tensor.ndim, list(tensor.shape)
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return tensor.to_local().new_empty(0), Box(tuple(starts), (0,) * tensor.ndim)
    if any(type(placement).__name__ not in ("Shard", "Replicate") for placement in tensor.placements):
        # Partial sums and interleaved shards are not blocks of the tensor.
        return tensor.full_tensor(), Box(tuple(starts), tuple(sizes))
    for axis, placement in enumerate(tensor.placements):
        if placement.is_shard():
            share = -(-sizes[placement.dim] // tensor.device_mesh.size(axis))
            start = min(share * coordinate[axis], sizes[placement.dim])
            starts[placement.dim] += start
            sizes[placement.dim] = min(share, sizes[placement.dim] - start)
    local = tensor.to_local()
    if list(local.shape) != sizes and (local.numel() or all(sizes)):
        raise Error(f"this rank's shard of {name!r} has the shape {list(local.shape)}, but its placements give {sizes}")
    return local, Box(tuple(starts), tuple(sizes))


def _runs(shape: Shape, box: Box, unit: int, base: int = 0) -> Iterator[Runs]:
    cut = [axis for axis, size in enumerate(box.sizes) if size != shape[axis]]
    if not cut:
        yield Runs(base, math.prod(shape) * unit)
        return
    last, row = cut[-1], math.prod(shape[1:]) * unit
    base += box.starts[0] * row
    if last == 0:
        yield Runs(base, box.sizes[0] * row)
    elif set(cut) <= {0, last}:
        step = math.prod(shape[last + 1 :]) * unit
        number = math.prod(box.sizes[:last])
        yield Runs(base + box.starts[last] * step, box.sizes[last] * step, number, shape[last] * step)
    else:
        for index in range(box.sizes[0]):
            yield from _runs(shape[1:], Box(box.starts[1:], box.sizes[1:]), unit, base + index * row)
