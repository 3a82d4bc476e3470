"""Refuses a push that would leave the engine computing something other than the trainer's model."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from moiety.connection import Connection
from moiety.errors import Error
from moiety.push import peft_model
from moiety.push.folders import read_text
from moiety.push.group import Group
from moiety.push.trainer_base import BaseWeight, Floats, base_weights, widen_by_rounding
from moiety.v1 import engine_pb2, engine_pb2_grpc, policy_pb2, policy_pb2_grpc

_OTHER_BASE = "start the engine from the trainer's base or send that with push_weights"
_OTHER_CONFIG = "restart the engine with that config, or with --hf-overrides"


class PolicyCheck:
    """One client's checks. It keeps the engine's sample of its base weights until another base is committed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = policy_pb2_grpc.PolicyStub(connection.channel)
        self._engine = engine_pb2_grpc.EngineStub(connection.channel)
        self._comparison: _Comparison | None = None

    def forget(self) -> None:
        """For when the engine has discarded its weights."""
        self._comparison = None

    def check_config(self, source: Any) -> None:
        """Compares the config of a model or checkpoint folder with the engine's. Bare tensors have none."""
        if isinstance(source, str | os.PathLike):
            path = Path(source, "config.json")
            text = read_text(path) if path.exists() else None
        else:
            text = _config_json(peft_model.without_wrappers(source))
        if text is not None:
            with _as_mismatch(_OTHER_CONFIG):
                self._connection.call(self._stub.CheckConfig, policy_pb2.CheckConfigRequest(config_json=text))

    def check_adapter(self, source: Any, adapter: str, ranks: Group) -> int | None:
        """Collective. For a PEFT model in memory, returns the commit id of the engine's base, which is the model's."""
        is_model = hasattr(source, "state_dict")
        if not any(ranks.gather(is_model)):  # An earlier error surfaces here, before any rank enters `state_dict`.
            return None

        def check() -> tuple[int, list[str]]:
            if not is_model:
                return self.compare([])
            model = peft_model.unwrap(source, adapter)
            with _as_mismatch("load the base as floats or with bitsandbytes"):
                weights = base_weights(model)
            if difference := peft_model.other_computation(model, adapter):
                raise _mismatch(
                    f"the model is not its base with the adapter {adapter!r}: {difference[0]}", difference[1]
                )
            self.check_config(model)
            return self.compare(weights)

        results: list[Any] = ranks.gather(ranks.attempt(check))
        if absent := set.intersection(*(set(names) for _, names in results)):
            raise _mismatch(f"the trainer's base lacks {min(absent)}, which the engine has", _OTHER_BASE)
        return int(min(commit_id for commit_id, _ in results))

    def compare(self, weights: list[BaseWeight]) -> tuple[int, list[str]]:
        """Checks this process's shards. Returns the base's commit id, and the engine's weights that are not given."""
        status = self._connection.call(self._engine.Status, engine_pb2.StatusRequest())
        layouts, comparison = [weight.layout() for weight in weights], self._comparison
        if comparison is None or (comparison.commit_id, comparison.layouts) != (status.base_commit_id, layouts):
            tensors = [
                {"name": weight.name, "shape": weight.shape, "integer": weight.holds_indices} for weight in weights
            ]
            with _as_mismatch(_OTHER_BASE):
                sample = self._connection.call(self._stub.SampleBase, policy_pb2.SampleBaseRequest(tensors=tensors))
            comparison = self._comparison = _Comparison(weights, layouts, sample)
        comparison.run(weights)
        return comparison.commit_id, comparison.absent


class _Comparison:
    """The engine's sample, cut down to the elements that this process holds."""

    def __init__(self, weights: list[BaseWeight], layouts: list[Any], sample: policy_pb2.SampleBaseResponse) -> None:
        import torch

        self.commit_id, self.layouts, self.absent = sample.base_commit_id, layouts, list(sample.absent)
        firsts, steps, lengths = np.frombuffer(sample.runs, "<i8").reshape(-1, 3).T
        indices = np.repeat(steps, lengths)  # The differences between neighbours, until they are summed.
        indices[np.cumsum(lengths) - lengths] = firsts - np.append(0, firsts + steps * (lengths - 1))[:-1]
        np.cumsum(indices, out=indices)
        counts = np.array(sample.counts, np.int64)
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

    def run(self, weights: list[BaseWeight]) -> None:
        """The trainer's elements are read every time, since PyTorch keeps no record of writes through `.data`."""
        if not self._counts.any():
            return
        read = [weight.read(*place) for weight, *place in zip(weights, self._indices, self._positions, strict=True)]
        lows, highs = zip(*read, strict=True)
        lowest = _on_host(lows)
        values = lowest, lowest if all(low is high for low, high in read) else _on_host(highs)
        if self._accepted is not None and all(map(np.array_equal, values, self._accepted)):
            return
        lowest, highest = widen_by_rounding(*values, self._counts)
        overlapping = (lowest < self._highest) & (self._lowest < highest)
        if not overlapping.all():
            ends, first = np.cumsum(self._counts), overlapping.argmin()
            differing = np.count_nonzero(~np.logical_and.reduceat(overlapping, (ends - self._counts)[self._counts > 0]))
            number = np.searchsorted(ends, first, "right")
            weight, index = weights[number], self._indices[number][first - ends[number]]
            raise _mismatch(
                f"the trainer's base weights are not the engine's: {differing} of {len(weights)} tensors differ by "
                f"more than rounding; {weight.name}{[int(i) for i in np.unravel_index(index, weight.shape)]} is "
                f"{(lowest[first] + highest[first]) / 2:.7g} in the trainer, "
                f"but {(self._lowest[first] + self._highest[first]) / 2:.7g} in the engine",
                _OTHER_BASE,
            )
        self._accepted = values


def config_fields(config: Any) -> dict[str, Any]:
    """A transformers config in memory, as the config.json from which transformers would build the same model."""
    fields: dict[str, Any] = json.loads(config.to_json_string(use_diff=False))
    rope = fields.get("rope_parameters") or {}
    # transformers 5 copies the factor into rope_parameters when it reads a file. One that is set later has no effect.
    if rope.get("rope_type") == "default" and "partial_rotary_factor" not in rope:
        fields.pop("partial_rotary_factor", None)
    return fields


def _config_json(model: Any) -> str | None:
    """The config of a transformers model. Releases differ in the epsilon of latent attention and in the limits of
    Mamba's time step, so those are taken from its modules."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return None
    config = config_fields(model.config)
    norms = (layer for path, layer in model.named_modules() if path.endswith(".kv_a_layernorm"))
    text_config = config.get("text_config") or config
    if "kv_lora_rank" in text_config and (epsilon := getattr(next(norms, None), "variance_epsilon", None)):
        text_config["latent_norm_eps"] = epsilon
    if "time_step_limit" in text_config:
        limits = {tuple(layer.time_step_limit) for layer in model.modules() if hasattr(layer, "time_step_limit")}
        text_config["time_step_limit"] = max(limits, default=text_config["time_step_limit"])
    return json.dumps(config)


def _on_host(parts: tuple[Any, ...]) -> Floats:
    """Joins tensors, with one copy for each run of them that shares a device and a type."""
    import torch

    runs = itertools.groupby(parts, lambda part: (part.device, part.dtype))
    return np.concatenate([torch.cat(list(run)).float().cpu().numpy() for _, run in runs])


@contextlib.contextmanager
def _as_mismatch(cure: str) -> Iterator[None]:
    """Adds the cure to a refusal of the trainer's config or tensors."""
    try:
        yield
    except Error as error:
        if error.code != grpc.StatusCode.INVALID_ARGUMENT:
            raise
        raise _mismatch(f"the trainer's model does not match the engine: {error.message}", cure) from None


def _mismatch(problem: str, cure: str) -> Error:
    return Error(f"{problem}; {cure}, or pass allow_mismatch=True", grpc.StatusCode.FAILED_PRECONDITION)
