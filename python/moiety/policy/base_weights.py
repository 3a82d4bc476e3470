"""Reads chosen elements of the base weights under a PEFT model, as the intervals of the values that they stand for."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moiety.errors import Error
from moiety.trainer.dtensor import Indices, local_indices

Floats = NDArray[np.float32]

# What adapters add to a state dict, and the scales that bitsandbytes keeps beside a weight.
_NOT_A_BASE_WEIGHT = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_|weight\.|SCB$|weight_format$)")
_READABLE = {"torch.bfloat16", "torch.float16", "torch.float32", "torch.float64", "torch.int32", "torch.int64"}


@dataclass(slots=True)
class BaseWeight:
    """One tensor of the base, which may be a DTensor or be quantised by bitsandbytes."""

    name: str
    tensor: Any
    quant_state: Any = None  # Of a 4-bit weight.
    row_scales: Any = None  # Of an 8-bit weight.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple((self.tensor if self.quant_state is None else self.quant_state).shape)

    @property
    def holds_indices(self) -> bool:
        return str(self.tensor.dtype) in ("torch.int32", "torch.int64")

    def layout(self) -> tuple[Any, ...]:
        """Everything that `locate` depends on."""
        tensor = self.tensor
        sharding = (tensor.device_mesh, tensor.placements) if hasattr(tensor, "device_mesh") else None
        return self.name, tensor.shape, tensor.dtype, tensor.device, sharding

    def locate(self, indices: Indices) -> tuple[NDArray[np.bool_] | slice, Indices]:
        """Which of these elements this process holds, and where they are in its stored tensor."""
        if self.quant_state is not None:
            indices = indices // (2 * self.tensor.element_size())
        if not hasattr(self.tensor, "device_mesh"):
            return slice(None), indices
        shape, held, positions = self.tensor.shape, np.ones(len(indices), bool), np.zeros_like(indices)
        shard = local_indices(self.tensor) or [indices[:0]] * len(shape)
        for size, wanted, own in zip(shape, np.unravel_index(indices, shape), shard, strict=True):
            place = np.full(size, -1)
            place[own] = np.arange(len(own))
            held &= place[wanted] >= 0
            positions = positions * len(own) + place[wanted]
        return held, positions[held]

    def read(self, indices: Indices, positions: Any) -> tuple[Any, Any]:
        """The lowest and highest values that held elements stand for, on their device. `locate` gives `positions`."""
        local = self.tensor.to_local() if hasattr(self.tensor, "device_mesh") else self.tensor
        stored = local.take(positions)
        if self.quant_state is not None:
            return _four_bit_intervals(stored, positions.new_tensor(indices), self.quant_state)
        if self.row_scales is None:
            return stored, stored
        step = self.row_scales[positions.new_tensor(indices // self.shape[1])] / 127
        return (stored - 0.5) * step, (stored + 0.5) * step


def base_weights(model: Any) -> list[BaseWeight]:
    """Under FSDP1 this is collective, as `state_dict` is."""
    state, weights = model.state_dict(), []
    for name, tensor in state.items():
        if _NOT_A_BASE_WEIGHT.search(name):
            continue
        weight = BaseWeight(name.replace(".original_module.", "."), tensor)
        path = name.removesuffix(".weight")
        if tensor.shape[-1:] == (1,) and path != name:  # The shape in which bitsandbytes stores 4-bit codes.
            module = model.get_submodule(path)
            weight.quant_state = getattr(module.weight, "quant_state", None) or getattr(module, "quant_state", None)
        elif str(tensor.dtype) not in _READABLE:
            weight.row_scales = state.get(f"{path}.SCB")
        quantised = weight.quant_state is not None or weight.row_scales is not None
        if tensor.is_meta or not (quantised or str(tensor.dtype) in _READABLE):
            raise Error(f"cannot read {name}, which is {'offloaded' if tensor.is_meta else tensor.dtype}")
        weights.append(weight)
    return weights


def _four_bit_intervals(stored: Any, indices: Any, state: Any) -> tuple[Any, Any]:
    """A value is `code * absmax`, with the nearest of 16 codes. The first value of a byte is in its high half."""
    import torch

    item_bytes = stored.view(torch.uint8).view(-1, stored.element_size())
    byte = item_bytes.gather(1, (indices // 2 % stored.element_size())[:, None])[:, 0].long()
    table = state.code.to(indices.device).float()
    code, levels = table[torch.where(indices % 2 == 0, byte >> 4, byte & 15)], table.unique()
    edges = torch.cat([levels[:1], (levels[:-1] + levels[1:]) / 2, levels[-1:]])
    level = torch.searchsorted(levels, code)
    block = indices // state.blocksize
    absmax, error = state.absmax[block], 0.0
    if state.nested:  # The scales are quantised too, to 8-bit codes that are less than 2 ** -6 apart.
        scale = state.state2.absmax[block // state.state2.blocksize]
        absmax, error = state.state2.code[absmax.long()] * scale + state.offset, scale * 2**-6
    error = error + absmax.abs() * 2**-8  # On the CPU, bitsandbytes rounds them to BF16.
    low, high = edges[level], edges[level + 1]
    return low * absmax - low.abs() * error, high * absmax + high.abs() * error


def widen_by_rounding(lowest: Floats, highest: Floats, counts: Indices) -> tuple[Floats, Floats]:
    """Adds half a unit in the last place on each side. The arrays hold `counts` elements of each tensor in turn.

    A tensor's precision is read from its values, since an FP32 tensor often holds weights that were BF16 on their way.
    What was quantised is taken to have been BF16 before.
    """
    counts = counts[counts > 0]
    starts = np.cumsum(counts) - counts
    used_bits = np.bitwise_or.reduceat(lowest.view(np.uint32), starts)
    bfloat16 = (used_bits & 0xFFFF == 0) | np.logical_or.reduceat(lowest != highest, starts)
    half_unit = np.select([bfloat16, used_bits & 0x1FFF == 0], [2**-8, 2**-11], 2**-22).astype(np.float32)
    margin = np.maximum(-lowest, highest)
    margin.view(np.uint32)[:] &= np.uint32(0x7F800000)  # Leaves the power of two below each magnitude.
    margin *= np.repeat(half_unit, counts)
    np.maximum(margin, np.float32(2**-24), out=margin)  # FP16's smallest step.
    return lowest - margin, highest + margin
