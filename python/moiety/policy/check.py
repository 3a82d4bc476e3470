"""Refuses a push that would leave the engine computing something other than the trainer's model."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from moiety.connection import Connection
from moiety.errors import Error
from moiety.policy.base_weights import BaseWeight, base_weights
from moiety.policy.comparison import Comparison
from moiety.policy.config import config_json
from moiety.text_lines import read_text
from moiety.trainer import peft_model
from moiety.trainer.group import Group
from moiety.v1 import engine_pb2, engine_pb2_grpc, policy_pb2, policy_pb2_grpc

_OTHER_BASE = "start the engine from the trainer's base or send that with push_weights"
_OTHER_CONFIG = "restart the engine with that config, or with --hf-overrides"


class PolicyCheck:
    """One client's checks. It keeps the engine's sample of its base weights until another base is committed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._stub = policy_pb2_grpc.PolicyStub(connection.channel)
        self._engine = engine_pb2_grpc.EngineStub(connection.channel)
        self._comparison: Comparison | None = None

    def forget(self) -> None:
        """For when the engine has discarded its weights."""
        self._comparison = None

    def check_config(self, source: Any) -> None:
        """Compares the config of a model or checkpoint folder with the engine's. Bare tensors have none."""
        if isinstance(source, str | os.PathLike):
            path = Path(source, "config.json")
            text = read_text(path) if path.exists() else None
        else:
            text = config_json(peft_model.without_wrappers(source))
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
            if difference := _other_computation(model, adapter):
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
            comparison = self._comparison = Comparison(weights, layouts, sample)
        if difference := comparison.difference(weights):
            raise _mismatch(difference, _OTHER_BASE)
        return comparison.commit_id, comparison.absent


def _other_computation(model: Any, adapter: str) -> tuple[str, str] | None:
    """If the model is anything but a frozen base with this adapter alone: the difference, and what to do about it."""
    if (active := peft_model.active_adapters(model)) != [adapter]:
        return f"its active adapters are {active}", "make that one active with set_adapter, or set peft_adapter="
    for path, layer in model.named_modules():
        if vars(layer).get("_disable_adapters"):
            return f"adapters are disabled in {path}", "enable them"
        if merged := vars(layer).get("merged_adapters"):
            return f"{path} has {merged} merged into its weight", "push before merging"
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name and ".modules_to_save." not in name:
            return f"{name} is trained but is no part of the adapter", "freeze it or list it in modules_to_save"
    return None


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
