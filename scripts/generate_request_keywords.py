"""Prints the fields of GenerateRequest as a TypedDict, so that type checkers know the Python client's keywords.

generate_stubs.sh runs it on the engine_pb2.pyi that protoc has just written. It needs only the standard library.
"""

import ast
import sys
from pathlib import Path

# The client fills in the first two itself, and takes the last three for each prompt.
LEFT_OUT = {"self", "prompts", "stream", "seed", "max_tokens", "adapter"}

HEADER = '''"""The keywords that follow from GenerateRequest, written by scripts/generate_stubs.sh."""

from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import Optional as _Optional, TypedDict


class MessageKeywords(TypedDict, total=False):'''


def main(stub: Path) -> None:
    classes = (node for node in ast.parse(stub.read_text()).body if isinstance(node, ast.ClassDef))
    message = next(node for node in classes if node.name == "GenerateRequest")
    constructor = next(node for node in message.body if isinstance(node, ast.FunctionDef) and node.name == "__init__")
    print(HEADER)
    for argument in constructor.args.args:
        if argument.arg not in LEFT_OUT and argument.annotation is not None:
            print(f"    {argument.arg}: {ast.unparse(argument.annotation)}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
