"""Finds the user behind a loopback connection, as the engine does: from the owner of the client's socket."""

import ipaddress
import struct
from pathlib import Path
from typing import Any

_READINGS = 3  # A table is not a snapshot: one reading can skip a socket while others are being opened and closed.
_LOCAL, _REMOTE, _UID, _INODE = 1, 2, 7, 9  # Columns.


def peer_user(peer: Any, local: Any) -> int | None:
    """The uid of the socket at `peer` that is connected to `local`, or None if this host has no such socket."""
    if not ipaddress.ip_address(peer[0]).is_loopback:
        return None
    wanted = _notation(peer), _notation(local)
    # The IPv4 table lacks the first 12 bytes of an IPv4-mapped address.
    tables = {"tcp": _notation(("0.0.0.0", 0))[:24], "tcp6": ""}
    for name, prefix in list(tables.items()) * _READINGS:
        table = Path("/proc/net", name)
        for row in map(str.split, table.read_text().splitlines() if table.exists() else ()):
            # A socket that its process has closed has no inode, and may be listed as root's.
            if (prefix + row[_LOCAL], prefix + row[_REMOTE]) == wanted and row[_INODE] != "0":
                return int(row[_UID])
    return None


def _notation(address: Any) -> str:
    """As /proc/net/tcp6 prints a socket's address, with an IPv4 one in its IPv4-mapped form."""
    host, port = address[:2]
    words = struct.unpack("=4I", ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}").packed)
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
