"""Finds a model's folder, on disk or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

import grpc

from moiety.errors import Error

# What the engine and `AutoTokenizer` read. This leaves out Python code and other formats of the same weights.
_FILES = [
    "config.json",
    "generation_config.json",
    "model*.safetensors*",
    "adapter_config.json",  # So that the engine sees an adapter that lies beside the model.
    "adapter_model*.safetensors*",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*",
]


def check_hub_id(model: str | os.PathLike[str]) -> None:
    """Call for a `model` that is not a folder, so that a mistyped path is not looked for on the hub."""
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise Error(f"{os.fspath(model)!r} is neither a folder nor a hub id (owner/name)", grpc.StatusCode.NOT_FOUND)


def model_folder(model: str | os.PathLike[str], *, revision: str | None = None, cache_dir: str | None = None) -> Path:
    """`model` if it is a folder; otherwise the download of that hub id, by default in the hub's own cache."""
    if Path(model).is_dir():
        if revision is not None:
            raise Error(f"{os.fspath(model)!r} is a folder, which has no revision {revision!r}")
        return Path(model)
    check_hub_id(model)
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(
            os.fspath(model), revision=revision, cache_dir=cache_dir, allow_patterns=_FILES, ignore_patterns="*.py"
        )
        return Path(folder)
    except OSError as error:
        message = f"{model!r} is not a folder, and could not be downloaded: {error}"
        raise Error(message, grpc.StatusCode.NOT_FOUND) from error
