"""`python -m moiety gateway`: OpenAI's HTTP API in front of an engine. Running it needs the `gateway` extra."""

import argparse
import asyncio
import importlib.util
import ipaddress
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
    add = command.add_argument_group("for trainers that expect vLLM").add_argument
    add(
        "--admin-endpoints",
        action="store_true",
        help="let admins pause, sleep, abort and unload; --load-root and --admin-hosts imply it",
    )
    add("--load-root", type=_directory, metavar="DIR", help="let admins load adapters and weights from under DIR")
    add(
        "--admin-hosts",
        type=ipaddress.ip_network,
        nargs="+",
        default=[],
        metavar="IP[/BITS]",
        help="without keys, every caller from these addresses is an admin",
    )
    add("--numeric-ranks", action="store_true", help="in prompt_logprobs, a token outside the top k has the rank k + 1")
    add("--return-sampling-mask", action="store_true", help="in /inference/v1/generate")
    add("--enable-return-routed-experts", action="store_true", help="in /inference/v1/generate")


def _directory(text: str) -> Path:
    if not (text and Path(text).is_dir()):  # An unset shell variable must not stand for the working directory.
        raise argparse.ArgumentTypeError(f"{text!r} is not a directory")
    return Path(text)


def require_packages() -> None:
    if missing := [name for name in ("aiohttp", "pydantic") if importlib.util.find_spec(name) is None]:
        raise Error(f"the gateway needs {' and '.join(missing)}; install this package with its `gateway` extra")


def run(client: Client, args: argparse.Namespace) -> None:
    """Serves until SIGTERM or SIGINT."""
    require_packages()
    from moiety.gateway import server

    asyncio.run(server.serve(client, args))
