"""`python -m moiety serve`: starts an engine and its gateway from a `vllm serve` command line, and ends both."""

import asyncio
import signal
import sys
from collections.abc import Sequence

import grpc

from moiety import gateway
from moiety.errors import Error
from moiety.hub import model_folder
from moiety.launcher import launch
from moiety.serve import command_line
from moiety.text import Tokenizer


def run(arguments: Sequence[str]) -> None:
    """Serves until a signal, or until the engine ends. What can be refused is refused before the model is loaded."""
    _exit_on_signals()
    line = command_line.parse(arguments)
    args = line.args
    api_key, admin_key = (path and path.read_text("utf-8") for path in (args.api_key_file, args.admin_key_file))
    api_key = args.api_key if api_key is None else api_key
    gateway.require_packages()
    from moiety.gateway import server

    listener = server.Listener(args)
    listener.check_access(engine_has_api_key=api_key is not None)
    listener.open().close()  # Finds a port that is taken.
    if line.without_effect:
        print(f"moiety: these flags change nothing here: {' '.join(line.without_effect)}", file=sys.stderr)
    folder = model_folder(args.model, revision=args.revision, cache_dir=args.download_dir)
    tokenizer = Tokenizer(args.tokenizer or folder)
    ranks = args.tensor_parallel_size * args.data_parallel_size
    with launch(folder, ranks=ranks, args=line.engine_flags, api_key=api_key, admin_key=admin_key) as client:
        client.tokenizer = tokenizer
        print(f"the engine takes gRPC calls at {client.address}", flush=True)
        asyncio.run(server.serve(client, args, lambda: client.process.poll() is not None))
        if status := client.process.poll():
            raise Error(f"the engine ended with status {status}", grpc.StatusCode.UNAVAILABLE)


def _exit_on_signals() -> None:
    """A signal ends the start-up through its `with` blocks. Later the gateway takes SIGTERM, and so the others too."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGTERM))
