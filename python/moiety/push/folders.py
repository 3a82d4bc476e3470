"""Reads the safetensors files of a checkpoint or adapter folder, and notices if they are rewritten meanwhile."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import ml_dtypes
import numpy as np
import safetensors

from moiety.errors import Error
from moiety.push.tensors import TYPE_NAMES, Bytes, Shard, whole_box
from moiety.text_lines import read_text


class Folder:
    """A `Source` that reads each tensor when its batch is due. `stem` is "model" or "adapter_model"."""

    lazy = False

    def __init__(self, folder: Path, stem: str) -> None:
        # safetensors looks the FP8 types up as attributes of NumPy, where ml_dtypes does not put them.
        for name in TYPE_NAMES.values():
            if name.startswith("float8"):
                vars(np).setdefault(name, getattr(ml_dtypes, name))
        watched = [*folder.glob(f"{stem}.safetensors*"), *folder.glob("adapter_config.json")]
        self._stamps = {path: _stamp(path) for path in watched}
        files = _weight_files(folder, stem)
        self._stamps = {path: _stamp(path) for path in files} | self._stamps
        self._shards = [shard for path in files for shard in _list_tensors(path, self._stamps[path])]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return ((shard.name, shard) for shard in self._shards)

    def check_unchanged(self) -> None:
        for path, stamp in self._stamps.items():
            _require_stamp(path, stamp)


def adapter_folder(folder: Path, adapter: str) -> Path:
    """PEFT saves the adapter "default" in the folder itself, and any other in a subfolder with its name."""
    holds_one = any(folder.glob("adapter_model.*"))
    if adapter == "default" and holds_one:
        return folder
    if any((folder / adapter).glob("adapter_model.*")):
        return folder / adapter
    if folder.absolute().name == adapter:
        return folder
    if others := sorted({file.parent.name for file in folder.glob("*/adapter_model.*")}):
        raise Error(f"{folder} has no adapter {adapter!r}; for peft_adapter=, its subfolders hold {others}")
    if holds_one:
        raise Error(f"{folder} has no subfolder {adapter!r}; to push the one adapter it holds, leave peft_adapter= out")
    return folder


def _weight_files(folder: Path, stem: str) -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        pickled = any(folder.glob(f"*{stem}*.bin"))
        hint = "; pickled files (.bin) are never read, so save it as safetensors" if pickled else ""
        raise Error(f"{folder} is not a folder with {single.name} or {index.name}{hint}")
    try:
        names = sorted(set(json.loads(read_text(index))["weight_map"].values()))
        if all(Path(name).name == name for name in names):
            return [folder / name for name in names]
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise Error(f"{index} must have a weight_map from tensors to files in the same folder")


def _list_tensors(path: Path, stamp: object) -> Iterator[Shard]:
    try:
        # Reading a memory-mapped file that has been truncated would kill the process with SIGBUS.
        file = safetensors.safe_open(path, "numpy", backend="pread")
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot read {path}: {error}") from None
    for name in file.offset_keys():
        entry = file.get_slice(name)
        dtype, shape = entry.get_dtype(), tuple(entry.get_shape())
        if dtype not in TYPE_NAMES:
            raise Error(f"cannot read {path}: tensor {name!r} has the type {dtype}, which cannot be pushed")
        read = functools.partial(_read_tensor, file, name, path, stamp)
        yield Shard(name, dtype, shape, whole_box(shape), read, allocates=True)


def _read_tensor(file: Any, name: str, path: Path, stamp: object) -> Bytes:
    try:
        data: Bytes = file.get_tensor(name).reshape(-1).view(np.uint8)
        return data
    except (OSError, safetensors.SafetensorError) as error:
        raise Error(f"cannot read {path}: {error}") from None
    finally:
        _require_stamp(path, stamp)


def _stamp(path: Path) -> object:
    """What changes when a file is written, replaced or removed. Tools can set the time of modification back."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_stamp(path: Path, stamp: object) -> None:
    if _stamp(path) != stamp:
        raise Error(
            f"{path} changed during the push, so nothing was committed; push it again once it is completely written",
            grpc.StatusCode.ABORTED,
        )
