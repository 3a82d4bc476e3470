"""Divides a `vllm serve` command line between the gateway and the engine."""

import argparse
import os
import re
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from moiety import gateway
from moiety.errors import Error
from moiety.launcher import engine_command, engine_environment
from moiety.serve import vllm_flags, words
from moiety.serve.words import Flags


@dataclass
class CommandLine:
    args: argparse.Namespace  # The gateway's flags, and this command's own.
    engine_flags: list[str]
    without_effect: list[str]


def parse(arguments: Sequence[str]) -> CommandLine:
    """Raises one error that names every flag which cannot be honoured."""
    parser, flags = _parser(), words.read(arguments)
    if "--help" in flags:
        parser.parse_args(["--help"])
    if "--model" not in flags:
        raise Error("name the model first, as in `python -m moiety serve MODEL [flags]`")
    known_to_engine = _engine_flags()
    own: list[str] = []
    engine: Flags = {}
    without_effect, problems = [], []
    for flag, values in flags.items():
        try:
            if (action := parser._option_string_actions.get(flag)) is not None:
                own += [flag, *values] if action.nargs is not None else [f"{flag}={words.single(flags, flag)}"]
            elif flag in vllm_flags.TRANSLATED:
                engine |= vllm_flags.TRANSLATED[flag](flags, flag)
            elif flag in known_to_engine:
                engine[flag] = values
            else:
                _require_no_effect(flags, flag, {*known_to_engine, *parser._option_string_actions})
                without_effect.append(flag)
        except Error as error:
            problems.append(error.message)
    if problems:
        raise Error("\n".join(problems))
    args = parser.parse_args(own)
    if args.api_key is not None and args.api_key_file is not None:
        raise Error("--api-key-file gives a second key beside --api-key or $VLLM_API_KEY; leave one out")
    if args.admin_hosts and (args.api_key or args.api_key_file or args.admin_key_file):
        raise Error("--admin-hosts is for an engine without keys")
    engine |= {"--tensor-parallel-size": [str(args.tensor_parallel_size)], "--port": [str(args.grpc_port)]}
    engine |= {"--data-parallel-size": [str(args.data_parallel_size)]}
    return CommandLine(args, [word for flag, values in engine.items() for word in (flag, *values)], without_effect)


def _require_no_effect(flags: Flags, flag: str, known: Collection[str]) -> None:
    """For a flag that neither the gateway nor the engine takes."""
    if flag in vllm_flags.ONLY:
        harmless, way = vllm_flags.ONLY[flag]
        if (value := words.single(flags, flag)) not in harmless:
            raise Error(f"{flag} {value}: {way}")
    elif flag in vllm_flags.REFUSED:
        raise Error(f"{flag}: {vllm_flags.REFUSED[flag]}")
    elif flag not in vllm_flags.NO_EFFECT:
        # The switches of the engine and the gateway are off unless they are given.
        turned_off = flag.startswith("--no-") and not flags[flag]
        if not (turned_off and words.opposite(flag) in {*known, *vllm_flags.NO_EFFECT, *vllm_flags.REFUSED}):
            raise Error(f"{flag}: Moiety has no such flag; docs/from-vllm.md says what there is")


def _engine_flags() -> set[str]:
    """The flags of `moiety serve`, from its own help, less those that this command sets or refuses."""
    command = engine_command(["serve", "--help"])
    result = subprocess.run(command, env=engine_environment(), capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise Error(f"{command[0]} cannot run: {result.stderr.strip()}")
    return set(re.findall(r"(?:^ +|,)(--[a-z][a-z0-9-]*)", result.stdout, re.MULTILINE)) - {
        "--ready-file",
        "--ssl-ca-certs",
    }


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m moiety serve",
        usage="%(prog)s MODEL [flags]",
        description="Starts an engine on this host, and the gateway in front of it, from a `vllm serve` command line.",
        epilog="It also takes the flags of `moiety serve --help`, and those of vLLM that docs/from-vllm.md lists.",
    )
    add = parser.add_argument
    add("--model", metavar="DIR|HUB_ID", help="in place of MODEL")
    add("--config", metavar="FILE", help="more flags, as YAML")
    add("--revision", help="of a model on the hub")
    add("--download-dir", metavar="DIR", help="default: the hub's own cache")
    add("--tokenizer", metavar="DIR|HUB_ID", help="default: the model's")
    add("--tensor-parallel-size", "-tp", type=_count, default=1, metavar="N", help="default: 1")
    add("--data-parallel-size", "-dp", type=_count, default=1, metavar="N", help="default: 1")
    add("--grpc-port", type=int, default=0, metavar="PORT", help="the engine's, on loopback (default: a free one)")
    add("--api-key", default=os.environ.get("VLLM_API_KEY") or None, metavar="KEY", help="default: $VLLM_API_KEY")
    add("--api-key-file", type=Path, metavar="FILE", help="the same key, where other users cannot see it")
    add("--admin-key-file", type=Path, metavar="FILE", help="the key for pausing and for changing weights")
    gateway.add_flags(parser)
    parser.set_defaults(ssl_ca_certs=None, ssl_client_certfile=None)  # The engine is on loopback, without TLS.
    parser.set_defaults(admin_endpoints=os.environ.get("VLLM_SERVER_DEV_MODE") == "1")
    return parser
