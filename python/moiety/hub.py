"""Finds a model's folder, on disk or on the Hugging Face Hub."""

import os
import re
from pathlib import Path

import grpc

from moiety.errors import Error

_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
_MODEL_FILES = [*_TOKENIZER_FILES, "config.json", "generation_config.json", "model*.safetensors*"]


def model_folder(model: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """`model` if it is a folder; otherwise the download of that hub id, which is kept in the hub's own cache."""
    if Path(model).is_dir():
        return Path(model)
    if not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        raise Error(f"{os.fspath(model)!r} is neither a folder nor a hub id (owner/name)", grpc.StatusCode.NOT_FOUND)
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=_MODEL_FILES if weights else _TOKENIZER_FILES)
        )
    except OSError as error:
        message = f"{model!r} is not a folder, and could not be downloaded: {error}"
        raise Error(message, grpc.StatusCode.NOT_FOUND) from error
