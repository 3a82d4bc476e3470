"""The endpoints that trainers expect of a vLLM server, beside OpenAI's. docs/from-vllm.md lists them."""

import argparse

from aiohttp import web

from moiety.connection import Connection
from moiety.gateway.http import Gateway
from moiety.gateway.vllm.admins import Admins
from moiety.gateway.vllm.control import Control
from moiety.gateway.vllm.info import Info
from moiety.gateway.vllm.load_root import LoadRoot
from moiety.gateway.vllm.tokens import Tokens


def add_to(application: web.Application, gateway: Gateway, connection: Connection, args: argparse.Namespace) -> None:
    root = None if args.load_root is None else LoadRoot(args.load_root)
    asked_for = args.admin_endpoints or args.admin_hosts or root
    Control(gateway, Admins(connection, args.admin_hosts) if asked_for else None, root).add_to(application)
    Info(gateway, sampling_mask=args.return_sampling_mask).add_to(application)
    Tokens(
        gateway,
        sampling_mask=args.return_sampling_mask,
        routed_experts=args.enable_return_routed_experts,
        numeric_ranks=args.numeric_ranks,
    ).add_to(application)
