"""Where the tensors of a push come from: a collection or model in memory, an iterator, or a folder."""

import enum
import json
import operator
import os
from collections.abc import ItemsView, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import grpc

from moiety.errors import Error
from moiety.push.fingerprints import fingerprints
from moiety.push.folders import Folder, adapter_folder
from moiety.text_lines import read_text
from moiety.trainer import peft_model


class Source(Protocol):
    """Named tensors. A value is a NumPy array, a PyTorch tensor, a DTensor or a `Shard`."""

    lazy: bool  # It makes its tensors as it goes, and may reuse their memory, so each is copied as it is yielded.

    def __iter__(self) -> Iterator[tuple[str, Any]]: ...

    def check_unchanged(self) -> None:
        """Called before the commit. Raises if what was sent may be a mix of two states."""


class Stream:
    lazy = True

    def __init__(self, pairs: Iterable[Any]) -> None:
        self._pairs = pairs

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return map(_pair, self._pairs)

    def check_unchanged(self) -> None:
        """Each tensor was copied while the iterator stood still."""


class Collection:
    """Tensors that are read where they lie, while other threads of the trainer could change them."""

    lazy = False

    def __init__(self, pairs: Iterable[Any]) -> None:
        if isinstance(pairs, Mapping):
            self._names, self._values = list(pairs), list(pairs.values())
        else:
            listed = list(map(_pair, pairs))
            self._names, self._values = [name for name, _ in listed], [value for _, value in listed]
        self._before = fingerprints(self._names, self._values)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip(self._names, self._values, strict=True)

    def check_unchanged(self) -> None:
        after = fingerprints(self._names, self._values)
        if after != self._before:
            name = self._names[list(map(operator.ne, after, self._before)).index(True)]
            raise Error(
                f"tensor {name!r} changed during the push, so nothing was committed; "
                "leave the tensors alone until the call returns, or push copies",
                grpc.StatusCode.ABORTED,
            )


def is_lazy(source: Any) -> bool:
    """Whether it may make its tensors as it goes. Having a length proves nothing: a progress bar has one."""
    held = isinstance(source, str | list | tuple | Mapping | ItemsView) or hasattr(source, "state_dict")
    return isinstance(source, Iterable) and not held


def weight_source(source: Any) -> Source:
    if isinstance(source, str | os.PathLike):
        if (marker := Path(source, "adapter_config.json")).exists():
            raise Error(
                f"{marker} marks an adapter, which push_weights would ignore; send it with push_adapter, and move it "
                "out of the folder to push base weights from there"
            )
        return Folder(Path(source), "model")
    if hasattr(source, "state_dict"):
        source = source.state_dict()
    if not isinstance(source, Iterable):
        raise Error(f"cannot push a {type(source).__name__}; give a folder, a model or (name, tensor) pairs")
    return Stream(source) if is_lazy(source) else Collection(source)


def adapter_source(source: Any, config: Any, peft_adapter: str) -> tuple[Source, str]:
    """The tensors, and the text of adapter_config.json: from `config` if it is given, or else from the source."""
    if isinstance(source, str | os.PathLike):
        path = adapter_folder(Path(source), peft_adapter)
        folder = Folder(path, "adapter_model")
        return folder, read_text(path / "adapter_config.json") if config is None else _config_text(config)
    if not hasattr(source, "state_dict"):
        return weight_source(source), _config_text(config)
    model = peft_model.unwrap(source, peft_adapter)
    text = _config_text(peft_model.adapter_config(model, peft_adapter) if config is None else config)
    peft_model.check_scales(model, peft_adapter, json.loads(text))
    return Collection(peft_model.adapter_tensors(model, peft_adapter)), text


def _config_text(config: Any) -> str:
    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset):
            return sorted(value)
        if isinstance(value, enum.Enum):
            return value.value
        raise Error(f"the adapter's config holds a {type(value).__name__}, which JSON cannot express")

    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise Error("(name, tensor) pairs need config=: a LoraConfig, or the contents of adapter_config.json as a dict")
    return json.dumps(dict(config), default=plain)


def _pair(item: Any) -> tuple[str, Any]:
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise Error(f"expected (name, tensor) pairs, but got a {type(item).__name__}")
    return item[0], item[1]
