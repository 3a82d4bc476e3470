"""Who may pause the engine or change its weights through the gateway. The rule is the engine's own.

If the engine has keys, only the caller's key counts. Otherwise the gateway lends its user's rights to that same user,
and to the hosts that the operator has named.
"""

import asyncio
import contextlib
import ipaddress
import os
from collections.abc import AsyncIterator, Sequence

import grpc
from aiohttp import web

from moiety.client import Client
from moiety.connection import Connection
from moiety.errors import Error, Restarted
from moiety.gateway.engine import bearer_key
from moiety.gateway.errors import ApiError
from moiety.gateway.vllm.peer import peer_user

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_PROXY_HEADERS = ("Forwarded", "Via", "X-Forwarded-For", "X-Real-IP")
_BROWSER_HEADERS = ("Origin", "Sec-Fetch-Site")  # Any web page can post to this port, but none can leave these out.
_CONFLICTS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ABORTED, grpc.StatusCode.ALREADY_EXISTS)
_CONTACT_SECONDS = 60.0


class Admins:
    def __init__(self, connection: Connection, hosts: Sequence[Network]) -> None:
        self._connection = connection
        self._hosts = hosts
        self._engine_has_keys = False
        with self._client("") as client:
            try:
                self._require_admin(client)
            except Error as error:
                if error.code not in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
                    raise
                self._engine_has_keys = error.code == grpc.StatusCode.UNAUTHENTICATED
        if hosts and self._engine_has_keys:
            raise Error("--admin-hosts is for an engine without keys; with keys, only the admin key gives that right")

    @contextlib.asynccontextmanager
    async def client_for(self, http: web.Request) -> AsyncIterator[Client]:
        """A client with the caller's rights, which the engine has found to be an admin's.

        Its calls block, so make them in a thread. If the caller disconnects, they are cancelled, and a push with them.
        """
        for name in _BROWSER_HEADERS:
            if name in http.headers:
                raise ApiError(f"a browser may not make this call, and the request has a browser's {name} header", 403)
        key = bearer_key(http.headers.get("Authorization", ""))
        if not (self._engine_has_keys or await self._trusted(http)):
            raise ApiError(
                f"before an engine without keys, only the user who runs the gateway (uid {os.geteuid()}) may make this "
                "call, on loopback and through no proxy; start the engine with --admin-key-file and send that key, or "
                "name the trainer's host in the gateway's --admin-hosts",
                403,
            )
        with self._client(key) as client:
            try:
                await asyncio.to_thread(self._require_admin, client)
                yield client
            except Error as error:
                if error.code in _CONFLICTS and not isinstance(error, Restarted):  # Trainers retry after a 503.
                    raise ApiError(error.message, 409) from None
                raise

    def _client(self, key: str) -> Client:
        return Client(self._connection.address, admin_key=key, credentials=self._connection.credentials)

    def _require_admin(self, client: Client) -> None:
        """Makes an admin call that changes nothing: it ends a push that does not exist."""
        client.connection.bind(self._connection.instance().instance_id, _CONTACT_SECONDS)
        try:
            client.abort_push("none")
        except Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise

    async def _trusted(self, http: web.Request) -> bool:
        if http.transport is None or any(name in http.headers for name in _PROXY_HEADERS):
            return False
        peer, local = (http.transport.get_extra_info(name) for name in ("peername", "sockname"))
        if any(ipaddress.ip_address(peer[0]) in network for network in self._hosts):
            return True
        return await asyncio.to_thread(peer_user, peer, local) == os.geteuid()
