"""Reads the spellings of a `vllm serve` command line into one list of values for each flag."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from moiety.errors import Error

Flags = dict[str, list[str]]

_SHORT = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpl": "--data-parallel-size-local",
    "-ep": "--enable-expert-parallel",
    "-h": "--help",
    "-O": "--optimization-level",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-tp": "--tensor-parallel-size",
}


def read(words: Sequence[str]) -> Flags:
    """A first word that is no flag is the value of `--model`. The command line wins over its `--config` file."""
    flags = _split(words if not words or _is_flag(words[0]) else ["--model", *words])
    if "--config" not in flags:
        return flags
    overridden = {opposite(flag) for flag in flags}
    saved = _from_file(Path(single(flags, "--config")))
    del flags["--config"]
    return {flag: values for flag, values in saved.items() if flag not in overridden} | flags


def single(flags: Flags, flag: str) -> str:
    if len(flags[flag]) != 1:
        raise Error(f"{flag} takes one value, not {len(flags[flag])}")
    return flags[flag][0]


def json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise Error(f"{flag} takes a JSON object: {error}") from None
    if not isinstance(value, dict):
        raise Error(f"{flag} takes a JSON object, not {text!r}")
    return value


def opposite(flag: str) -> str:
    """`--no-x` for `--x`, and the reverse."""
    return "--" + flag.removeprefix("--no-") if flag.startswith("--no-") else "--no-" + flag.removeprefix("--")


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def _split(words: Sequence[str]) -> Flags:
    groups: list[tuple[str, list[str]]] = []
    for word in words:
        if _is_flag(word):
            name, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            groups.append((name, [value] if equals else []))
        else:
            groups[-1][1].append(word)
    flags: Flags = {}
    for name, values in groups:
        flag, *keys = name.split(".")
        flag = _SHORT.get(flag, flag.replace("_", "-"))
        if keys:  # `--flag.a.b 1` is `--flag '{"a": {"b": 1}}'`.
            whole = inner = json_object(flag, single(flags, flag)) if flag in flags else {}
            for key in keys[:-1]:
                inner = inner.setdefault(key, {})
                if not isinstance(inner, dict):
                    raise Error(f"{name} goes inside {key}, which is not a JSON object")
            inner[keys[-1]] = _json_or_text(single({name: values}, name))
            values = [json.dumps(whole)]
        flags.pop(opposite(flag), None)
        flags[flag] = values
    return flags


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _from_file(path: Path) -> Flags:
    try:
        settings = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise Error(f"--config: cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:  # Its own text quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        raise Error(f"--config: {path} is not YAML{f' at line {mark.line + 1}' if mark else ''}") from None
    if not isinstance(settings, dict):
        raise Error(f"--config: {path} must hold `flag: value` lines")
    flags: Flags = {}
    for name, value in settings.items():
        flag = "--" + str(name).replace("_", "-")
        if isinstance(value, bool):
            flags[flag if value else opposite(flag)] = []
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            flags[flag] = [json.dumps(each, default=str) if isinstance(each, dict) else str(each) for each in values]
    return flags
