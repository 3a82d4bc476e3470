"""Runs `python -m moiety serve`, and sends it plain HTTP."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import moiety
from moiety import bundled

SMALL = ["--device", "cpu", "--dtype", "float32", "--max-num-seqs", 32, "--num-gpu-blocks-override", 512]


@dataclass
class Served:
    process: subprocess.Popen
    address: str  # The engine's.
    port: int  # The gateway's.

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def engine(self):
        """A client of the engine. Afterwards the engine is resumed, and adapters that were added are unloaded."""
        with moiety.Client(self.address) as client:
            before = {adapter.name for adapter in client.list_adapters()}
            yield client
            client.resume()
            for name in {adapter.name for adapter in client.list_adapters()} - before:
                client.unload_adapter(name)

    def call(self, path, body=None, *, method="POST", source="127.0.0.1", **headers):
        """Returns the status, and the JSON or, of an error, its message."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60, source_address=(source, 0))
        with contextlib.closing(connection):
            text = None if body is None else json.dumps(body, default=str)
            connection.request(method, path, text, {"Content-Type": "application/json"} | headers)
            response = connection.getresponse()
            reply = json.loads(response.read())
        return response.status, reply["error"]["message"] if "error" in reply else reply

    def ok(self, path, body=None, **options):
        status, reply = self.call(path, body, **options)
        assert status == 200, reply
        return reply


@contextlib.contextmanager
def serve_command(*flags, **variables):
    """The process, whose standard error is in its `log` file. It is ended with the block."""
    environment = os.environ | {"PYTHONPATH": str(Path(moiety.__file__).parents[1]), "VLLM_API_KEY": ""}
    environment |= {"VLLM_SERVER_DEV_MODE": ""} | variables
    command = [sys.executable, "-m", "moiety", "serve", *map(str, [bundled.MODEL, "--port", 0, *SMALL, *flags])]
    with tempfile.NamedTemporaryFile("w+") as log:
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            process.log = Path(log.name)
            try:
                yield process
            finally:
                process.terminate()


@contextlib.contextmanager
def served(*flags, **variables):
    """Serves the bundled model. Nothing may end in a traceback."""
    with serve_command(*flags, **variables) as process:
        addresses = re.findall(r"127\.0\.0\.1:\d+", process.stdout.readline() + process.stdout.readline())
        assert len(addresses) == 2, process.log.read_text()
        yield Served(process, addresses[0], int(addresses[1].partition(":")[2]))
        process.terminate()
        process.wait(60)
        assert "Traceback" not in process.log.read_text(), process.log.read_text()
