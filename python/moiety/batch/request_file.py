"""The input of a batch job: JSON lines of requests, an OpenAI batch file, or plain text with a prompt on each line."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import xxhash

from moiety.errors import Error
from moiety.request_schema import RequestFields
from moiety.text_lines import text_lines

Json = dict[str, Any]
RequestId = str | int | float


@dataclass(frozen=True)
class Request:
    line: int
    id: RequestId
    fields: Json  # The line's other entries, over the command line's.
    problem: str = ""  # Why the line could not be read.

    @property
    def hash(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self.fields, sort_keys=True).encode())

    @property
    def samples(self) -> int:
        body = self.fields.get("body", self.fields)
        n = body.get("n") if isinstance(body, dict) else None
        return n if isinstance(n, int) and n > 0 else 1


class RequestFile:
    """Entering it reads the whole file once, and raises for a fault of the file, such as a repeated id."""

    def __init__(self, path: Path, defaults: RequestFields) -> None:
        self._path = path
        self._defaults: Json = json.loads(json.dumps(defaults))  # In the form that a line would give them.
        self.is_openai = False
        self.needs_gateway = False  # It holds chats, which only the gateway's code turns into prompts.
        self.has_text = False
        self.count = 0

    def __enter__(self) -> "RequestFile":
        self._file: IO[bytes] = self._path.open("rb")
        try:
            if not self._file.seekable():
                with self._file as pipe:
                    self._file = tempfile.TemporaryFile()
                    shutil.copyfileobj(pipe, self._file)
            self._check()
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[Request]:
        self._file.seek(0)
        is_text = self._path.suffix.lower() == ".txt"
        for position, (number, text) in enumerate(text_lines(self._file, str(self._path))):
            if position == 0 and _is_request(text):  # Some editors add .txt to any name.
                is_text = False
            try:
                fields = {"prompt": text} if is_text else _json_object(text)
                if position == 0:
                    self.is_openai = "custom_id" in fields or "body" in fields
                yield self._request(number, fields, text)
            except ValueError as error:
                # A later line fails alone, under its number. OpenAI's format has no place for that.
                if position == 0 or self.is_openai:
                    raise Error(f"{self._path}, line {number}: {error}") from None
                yield Request(number, number, {}, str(error))

    def _check(self) -> None:
        lines: dict[RequestId, int] = {}
        for request in self:
            if (first := lines.setdefault(request.id, request.line)) != request.line:
                raise Error(
                    f"{self._path}: line {request.line} repeats the id {request.id!r} of line {first}, so their "
                    "results could not be told apart; give each its own (a line without one goes by its number)"
                )
            self.needs_gateway |= self.is_openai or "messages" in request.fields
            self.has_text |= self.needs_gateway or "prompt" in request.fields or "stop" in request.fields
        self.count = len(lines)
        if self.is_openai and self._defaults:
            name = min(self._defaults)
            raise Error(f"an OpenAI batch file takes no request fields from the command line; put {name} in its bodies")

    def _request(self, number: int, given: Json, text: str) -> Request:
        fields = {name: value for name, value in given.items() if value is not None}
        if self.is_openai and "custom_id" not in fields:
            raise ValueError("custom_id is missing")
        id_key = "custom_id" if self.is_openai else "id"
        request_id = fields.pop(id_key, number)
        if type(request_id) not in (str, int, float) or isinstance(request_id, float) and not math.isfinite(request_id):
            raise ValueError(f"an id must be a string or a number, not {json.dumps(request_id)[:100]}")
        if isinstance(request_id, float) and Decimal(repr(request_id)) != json.loads(text, parse_float=Decimal)[id_key]:
            raise ValueError(f"the id would come back rounded, as {request_id}; write it as a string")
        prompt = fields.get("prompt")
        if "messages" not in fields and isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            fields["messages"] = fields.pop("prompt")  # As in TRL's and verl's data sets.
        return Request(number, request_id, {name: _whole(value) for name, value in (self._defaults | fields).items()})


def _is_request(text: str) -> bool:
    try:
        return not _json_object(text).keys().isdisjoint({"prompt", "messages", "prompt_token_ids", "custom_id"})
    except ValueError:
        return False


def _json_object(text: str) -> Json:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        value, cause = None, f"it is not JSON ({getattr(error, 'msg', 'too large')})"
    else:
        cause = "it is not a JSON object"
    if isinstance(value, dict):
        return value
    cure = "`jq -c '.[]'` turns a list into lines" if text.lstrip().startswith("[") else "plain prompts go in a .txt"
    raise ValueError(f"{cause}; each request must be one JSON object on one line, and {cure}")


def _whole(value: Any) -> Any:
    """Data frames write whole numbers as 8.0 once a column has gaps."""
    if isinstance(value, list):
        return [_whole(each) if isinstance(each, float) else each for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
