"""Client and trainer helpers for the Moiety engine."""

from moiety.async_client import AsyncClient
from moiety.client import Client
from moiety.errors import Error, Restarted
from moiety.launcher import LaunchedClient, launch
from moiety.pool import Pool
from moiety.sample import Sample, VersionSpan
from moiety.text import Tokenizer

__all__ = [
    "AsyncClient",
    "Client",
    "Error",
    "LaunchedClient",
    "Pool",
    "Restarted",
    "Sample",
    "Tokenizer",
    "VersionSpan",
    "launch",
]
