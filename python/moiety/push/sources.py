"""Turns folders, models and collections into (name, tensor) pairs."""

import enum
import json
import math
import mmap
import os
import warnings
from collections.abc import ItemsView, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from moiety.errors import Error
from moiety.push import peft_model
from moiety.push.tensors import ITEM_SIZES, Shard, whole

Pairs = Iterable[tuple[str, Any]]


def is_lazy(source: Any) -> bool:
    """Whether it may make its tensors as it goes. Having a length proves nothing: a progress bar has one."""
    held = isinstance(source, str | list | tuple | Mapping | ItemsView) or hasattr(source, "state_dict")
    return isinstance(source, Iterable) and not held


def weight_pairs(source: Any) -> Pairs:
    if isinstance(source, str | os.PathLike):
        return _read_folder(Path(source), "model")
    if hasattr(source, "state_dict"):
        source = source.state_dict()
    if isinstance(source, Mapping):
        return source.items()
    if not isinstance(source, Iterable):
        raise Error(f"cannot push a {type(source).__name__}; give a folder, a model or (name, tensor) pairs")
    return source


def adapter_pairs(source: Any, peft_adapter: str) -> Pairs:
    if isinstance(source, str | os.PathLike):
        return _read_folder(_adapter_folder(Path(source), peft_adapter), "adapter_model")
    if not hasattr(source, "state_dict"):
        return weight_pairs(source)
    return peft_model.adapter_tensors(peft_model.unwrap(source, peft_adapter), peft_adapter).items()


def adapter_config(source: Any, config: Any, peft_adapter: str) -> str:
    """The text of adapter_config.json: from `config` if it is given, or else from the source. It must fit a model."""
    if config is None and isinstance(source, str | os.PathLike):
        return _read_text(_adapter_folder(Path(source), peft_adapter) / "adapter_config.json")
    model = peft_model.unwrap(source, peft_adapter) if hasattr(source, "state_dict") else None
    if config is None and model is not None:
        config = model.peft_config[peft_adapter]
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise Error("(name, tensor) pairs need config=: a LoraConfig, or the contents of adapter_config.json as a dict")
    if model is not None:
        peft_model.check_scales(model, peft_adapter, config)
    return json.dumps(dict(config), default=_plain)


def _adapter_folder(folder: Path, adapter: str) -> Path:
    """PEFT saves the adapter "default" in the folder itself, and any other in a subfolder with its name."""
    if adapter == "default" and any(folder.glob("adapter_model.*")):
        return folder
    if any((folder / adapter).glob("adapter_model.*")):
        return folder / adapter
    if folder.absolute().name == adapter:
        return folder
    if others := sorted({file.parent.name for file in folder.glob("*/adapter_model.*")}):
        raise Error(f"{folder} has no adapter {adapter!r}; for peft_adapter=, its subfolders hold {others}")
    if adapter != "default" and any(folder.glob("adapter_model.*")):  # As transformers saves one of any name.
        warnings.warn(f"{folder} has no subfolder {adapter!r}; pushing the one adapter that it holds", stacklevel=2)
    return folder


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if isinstance(value, enum.Enum):
        return value.value
    raise Error(f"the adapter's config holds a {type(value).__name__}, which JSON cannot express")


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {path}: {error}") from None


def _read_folder(folder: Path, stem: str) -> Pairs:
    files = [f"{stem}.safetensors"]
    index = folder / f"{stem}.safetensors.index.json"
    if not (folder / files[0]).exists():
        if not index.exists():
            pickled = any(folder.glob(f"*{stem}*.bin"))
            hint = "; pickled files (.bin) are never read, so save it as safetensors" if pickled else ""
            raise Error(f"{folder} is not a folder with {files[0]} or {index.name}{hint}")
        try:
            files = sorted(set(json.loads(_read_text(index))["weight_map"].values()))
            plain = all(Path(file).name == file for file in files)
        except (AttributeError, KeyError, TypeError, ValueError):
            plain = False
        if not plain:
            raise Error(f"{index} must have a weight_map from tensors to files in the same folder")
    return [(shard.name, shard) for file in files for shard in _map_safetensors(folder / file)]


def _map_safetensors(path: Path) -> list[Shard]:
    """The safetensors package would copy every tensor, and gives no BF16 without PyTorch."""
    try:
        with path.open("rb") as file:
            contents = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        start = 8 + int(contents[:8].view("<u8")[0])
        if start > min(len(contents), 100 << 20):
            raise ValueError("its header is cut short, or it is not a safetensors file")
        header = json.loads(contents[8:start].tobytes())
        header.pop("__metadata__", None)
        shards, position = [], 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            begin, end = entry["data_offsets"]
            data, shape = contents[start + begin : start + end], tuple(entry["shape"])
            if begin != position or len(data) != math.prod(shape) * ITEM_SIZES[entry["dtype"]]:
                raise ValueError(f"tensor {name!r} is truncated or out of place")
            shards.append(whole(name, entry["dtype"], shape, data))
            position = end
        return shards
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {error}") from None
    except (AttributeError, KeyError, TypeError) as error:
        raise Error(f"cannot read {path}: its header is malformed or has an unknown type ({error})") from None
