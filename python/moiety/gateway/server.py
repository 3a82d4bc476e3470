"""Runs the gateway until a signal, after checking that its address would not expose the engine or its keys."""

import argparse
import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
import ssl
from collections.abc import Callable
from typing import Any

import grpc
from aiohttp import web

from moiety.client import Client
from moiety.errors import Error
from moiety.gateway import vllm
from moiety.gateway.engine import Caller, Engine
from moiety.gateway.routes import Routes

_POLL_SECONDS = 0.1
_GRACE_SECONDS = 2.0  # aiohttp waits twice this long for unfinished requests.


class Listener:
    """Where and how the gateway listens. The flags are checked here, which needs no engine."""

    def __init__(self, args: argparse.Namespace) -> None:
        if args.max_body_bytes < 1:
            raise Error(f"--max-body-bytes must be at least 1, not {args.max_body_bytes}")
        self.tls = _tls(args)
        family, address = _resolve(args.host, args.port)
        exposed = not (ipaddress.ip_address(address[0]).is_loopback or args.insecure)
        if exposed and args.ssl_ca_certs and self.tls is None:
            raise Error(
                f"the engine uses TLS, but callers' keys would reach --host {args.host} in the clear; "
                "pass --ssl-certfile and --ssl-keyfile, or --insecure"
            )
        certified = self.tls is not None and self.tls.verify_mode == ssl.CERT_REQUIRED
        self._needs_api_key = exposed and not certified
        self._host = args.host
        self._family, self._address = family, address

    def check_access(self, *, engine_has_api_key: bool) -> None:
        if self._needs_api_key and not engine_has_api_key:
            raise Error(
                f"other machines can reach --host {self._host}, and the engine asks for no key; "
                "start the engine with --api-key-file, or pass --insecure"
            )

    def open(self) -> socket.socket:
        return socket.create_server(self._address, family=self._family)


async def serve(client: Client, args: argparse.Namespace, engine_has_ended: Callable[[], bool] = lambda: False) -> None:
    """Returns after SIGTERM or SIGINT, or once `engine_has_ended`."""
    listener = Listener(args)
    async with contextlib.AsyncExitStack() as stack:
        engine = Engine(client.connection)
        stack.push_async_callback(engine.channel.close)
        listener.check_access(engine_has_api_key=await _needs_key(engine))
        name = args.served_model_name or args.model or engine.facts.model
        if any(adapter.name == name for adapter in client.list_adapters()):
            raise Error(f"an adapter is called {name!r} too; choose another --served-model-name")
        routes = Routes(engine, client.tokenizer, name, args.max_body_bytes, numeric_ranks=args.numeric_ranks)
        application = routes.application()
        vllm.add_to(application, routes.gateway, client.connection, args)
        runner = web.AppRunner(
            application,
            handler_cancellation=True,  # A client that leaves cancels its handler, and so its call of the engine.
            shutdown_timeout=_GRACE_SECONDS,
            access_log=None,
            logger=_silent_logger(),
        )
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        site = web.SockSite(runner, listener.open(), ssl_context=listener.tls, backlog=socket.SOMAXCONN)
        await site.start()
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        print(f"serving {name!r} at {site.name}/v1", flush=True)
        while not (stop.is_set() or engine_has_ended()):
            await asyncio.sleep(_POLL_SECONDS)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Resolves the host once, so that the address that is checked for loopback is the one that is bound."""
    if not 0 <= port < 2**16:
        raise Error(f"--port must be from 0 to 65535, not {port}")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except socket.gaierror as error:
        raise Error(f"--host {host!r}: {error.strerror}") from None
    return family, address


def _tls(args: argparse.Namespace) -> ssl.SSLContext | None:
    """The HTTPS settings, if any. Before an engine with mutual TLS, callers must show certificates of their own."""
    mutual = args.ssl_client_certfile is not None and not args.insecure
    if args.ssl_certfile is None:
        if args.ssl_keyfile is not None:
            raise Error("--ssl-keyfile needs --ssl-certfile")
        if mutual:
            raise Error(
                "with --ssl-client-certfile the gateway asks its callers for certificates too; "
                "pass --ssl-certfile and --ssl-keyfile, or --insecure to let them in without"
            )
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(args.ssl_certfile, args.ssl_keyfile)
    except OSError as error:
        raise Error(f"--ssl-certfile and --ssl-keyfile must name a PEM certificate and its key: {error}") from None
    if mutual:
        context.load_verify_locations(args.ssl_ca_certs)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


async def _needs_key(engine: Engine) -> bool:
    try:
        await Caller(engine).status()
    except Error as error:
        if error.code == grpc.StatusCode.UNAUTHENTICATED:
            return True
        raise
    return False


def _silent_logger() -> logging.Logger:
    """aiohttp's reports of malformed requests quote the line at fault, which may hold a key."""
    logger = logging.getLogger("moiety.gateway.http")
    logger.disabled = True
    return logger
