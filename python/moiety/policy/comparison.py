"""Compares a trainer's base weights with a sample of the engine's, allowing for rounding on either side."""

import itertools
from typing import Any

import numpy as np

from moiety.policy.base_weights import BaseWeight, Floats, widen_by_rounding
from moiety.trainer.dtensor import Indices
from moiety.v1 import policy_pb2


class Comparison:
    """The engine's sample, cut down to the elements that this process holds."""

    def __init__(self, weights: list[BaseWeight], layouts: list[Any], sample: policy_pb2.SampleBaseResponse) -> None:
        import torch

        self.commit_id, self.layouts, self.absent = sample.base_commit_id, layouts, list(sample.absent)
        indices, counts = _sampled_indices(sample), np.array(sample.counts, np.int64)
        held, self._indices, positions = np.zeros(len(indices), bool), [], []
        for weight, (start, end) in zip(weights, itertools.pairwise([0, *np.cumsum(counts).tolist()]), strict=True):
            own, stored_at = weight.locate(indices[start:end])
            held[start:end][own] = True
            self._indices.append(indices[start:end][own])
            positions.append(stored_at)
        self._counts = np.array([len(each) for each in positions], np.int64)
        everything = torch.from_numpy(np.concatenate([indices[:0], *positions]))
        devices = [weight.tensor.device for weight in weights]
        copies = {device: everything.to(device).split(self._counts.tolist()) for device in set(devices)}
        self._positions = [copies[device][number] for number, device in enumerate(devices)]
        engine = widen_by_rounding(np.frombuffer(sample.lowest, "<f4"), np.frombuffer(sample.highest, "<f4"), counts)
        self._lowest, self._highest = engine if held.all() else (bound[held] for bound in engine)
        self._accepted: tuple[Floats, Floats] | None = None

    def difference(self, weights: list[BaseWeight]) -> str | None:
        """Describes how the trainer's weights differ from the sample, if they do.

        They are read every time, since PyTorch keeps no record of writes through `.data`.
        """
        if not self._counts.any():
            return None
        read = [weight.read(*place) for weight, *place in zip(weights, self._indices, self._positions, strict=True)]
        lows, highs = zip(*read, strict=True)
        lowest = _on_host(lows)
        values = lowest, lowest if all(low is high for low, high in read) else _on_host(highs)
        if self._accepted is not None and all(map(np.array_equal, values, self._accepted)):
            return None
        lowest, highest = widen_by_rounding(*values, self._counts)
        overlapping = (lowest < self._highest) & (self._lowest < highest)
        if not overlapping.all():
            ends, first = np.cumsum(self._counts), overlapping.argmin()
            differing = np.count_nonzero(~np.logical_and.reduceat(overlapping, (ends - self._counts)[self._counts > 0]))
            number = np.searchsorted(ends, first, "right")
            weight, index = weights[number], self._indices[number][first - ends[number]]
            return (
                f"the trainer's base weights are not the engine's: {differing} of {len(weights)} tensors differ by "
                f"more than rounding; {weight.name}{[int(i) for i in np.unravel_index(index, weight.shape)]} is "
                f"{(lowest[first] + highest[first]) / 2:.7g} in the trainer, "
                f"but {(self._lowest[first] + self._highest[first]) / 2:.7g} in the engine"
            )
        self._accepted = values
        return None


def _sampled_indices(sample: policy_pb2.SampleBaseResponse) -> Indices:
    """Expands the sample's runs of evenly spaced indices, as a running sum of the differences between neighbours."""
    firsts, steps, lengths = np.frombuffer(sample.runs, "<i8").reshape(-1, 3).T
    differences = np.repeat(steps, lengths)
    differences[np.cumsum(lengths) - lengths] = firsts - np.append(0, firsts + steps * (lengths - 1))[:-1]
    return np.cumsum(differences, out=differences)


def _on_host(parts: tuple[Any, ...]) -> Floats:
    """Joins tensors, with one copy for each run of them that shares a device and a type."""
    import torch

    runs = itertools.groupby(parts, lambda part: (part.device, part.dtype))
    return np.concatenate([torch.cat(list(run)).float().cpu().numpy() for _, run in runs])
