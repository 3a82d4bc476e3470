"""`python -m moiety gateway`: OpenAI's HTTP API in front of an engine. Running it needs the `gateway` extra."""

import argparse
import asyncio
import importlib.util
from pathlib import Path

from moiety.client import Client
from moiety.errors import Error


def add_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    command.add_argument("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    command.add_argument("--insecure", action="store_true", help="let in callers that nothing has identified")
    command.add_argument("--ssl-certfile", type=Path, metavar="FILE", help="serve HTTPS with this certificate")
    command.add_argument("--ssl-keyfile", type=Path, metavar="FILE", help="the certificate's private key")
    command.add_argument("--served-model-name", metavar="NAME", help="default: --model, or the engine's model folder")
    command.add_argument("--max-body-bytes", type=int, default=2**23, metavar="N", help="default: %(default)s")


def run(client: Client, args: argparse.Namespace) -> None:
    """Serves until SIGTERM or SIGINT."""
    if missing := [name for name in ("aiohttp", "pydantic") if importlib.util.find_spec(name) is None]:
        raise Error(f"the gateway needs {' and '.join(missing)}; install this package with its `gateway` extra")
    from moiety.gateway import server

    asyncio.run(server.serve(client, args))
