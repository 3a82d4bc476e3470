"""`python -m moiety`: the demo, and commands for a running engine."""

import argparse
import json
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from moiety import batch, demo, gateway, request_schema, serve, watch
from moiety.client import DEFAULT_ADDRESS, Client
from moiety.detokenizer import Detokenizer
from moiety.errors import Error, did_you_mean
from moiety.launcher import launch
from moiety.text_lines import text_lines

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Parser(argparse.ArgumentParser):
    """Suggests the nearest flag for a misspelt one.

    It allows no abbreviations, or `--api-key KEY` would be read as `--api-key-file` and print the key in an error.
    """

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self.allow_abbrev = False
        parsed, unknown = super().parse_known_args(args, namespace)
        for flag in (word.partition("=")[0] for word in unknown if word.startswith("--")):
            self.error(f"there is no flag {flag}{did_you_mean(flag, self._option_string_actions)}")
        return parsed, unknown


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["serve"]:  # Its flags are vLLM's, which have a grammar of their own.
            serve.run(words[1:])
            return 0
        args = _parser().parse_args(words)
        if args.command == "demo":
            demo.run(args.ranks, ["--device", args.device, *shlex.split(args.engine_args)])
        elif args.run is _generate and batch.is_requested(args):
            return batch.run(args, _generate_fields(args), lambda: _connect(args))
        else:
            with _connect(args) as client:
                args.run(client, args)
    except (Error, OSError, UnicodeError) as error:
        print(f"moiety: {_printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _printable(text: str) -> str:
    """Escapes control characters, so that a model's output cannot send commands to the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _credentials(args: argparse.Namespace) -> grpc.ChannelCredentials | None:
    trusted, key, certificate = files = (args.ssl_ca_certs, args.ssl_client_keyfile, args.ssl_client_certfile)
    if (key or certificate) and not all(files):
        raise Error("mutual TLS needs all of --ssl-ca-certs, --ssl-client-certfile and --ssl-client-keyfile")
    return grpc.ssl_channel_credentials(*(path and path.read_bytes() for path in files)) if trusted else None


def _connect(args: argparse.Namespace) -> Client:
    key_files = (args.api_key_file, args.admin_key_file)
    api_key, admin_key = (path.read_text("utf-8") if path else None for path in key_files)
    options = dict(api_key=api_key, admin_key=admin_key, credentials=_credentials(args), tokenizer=args.tokenizer)
    if args.model:
        return launch(args.model, ranks=args.ranks, args=shlex.split(args.engine_args), **options)
    if args.ranks != 1 or args.engine_args:
        raise Error("--ranks and --engine-args are for an engine started with --model")
    if args.ready_file:
        return Client.from_ready_file(args.ready_file, args.timeout, **options)
    return Client(args.address, **options)


def _generate_fields(args: argparse.Namespace) -> request_schema.RequestFields:
    names = ("stop", "include_stop_str_in_output", "add_special_tokens", "skip_special_tokens", "fit_context")
    own: Any = {name: value for name in names if (value := getattr(args, name)) is not None}
    return {**request_schema.fields_set_on(args), **own}


def _generate(client: Client, args: argparse.Namespace) -> None:
    prompts = args.prompts or [line for _, line in text_lines(sys.stdin.buffer, "standard input")]
    for sample in client.generate(prompts, **_generate_fields(args)):
        print(json.dumps(sample.to_dict()) if args.json else _printable(sample.text or ""))


def _chat(client: Client, args: argparse.Namespace) -> None:
    messages = [{"role": "system", "content": args.system}] if args.system else []
    tokenizer = client.tokenizer
    while True:
        try:
            question = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if not question.strip():
            continue
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.encode_chat(messages)
        detokenizer, pieces = Detokenizer(tokenizer, after=prompt), []
        for sample in client.stream([prompt], **request_schema.fields_set_on(args)):
            pieces.append("".join(map(detokenizer.add, sample.new_token_ids)))
            print(_printable(pieces[-1]), end="", flush=True)
        pieces.append(detokenizer.finish())
        print(pieces[-1])
        messages.append({"role": "assistant", "content": "".join(pieces)})


def _push(client: Client, args: argparse.Namespace) -> None:
    options = {
        name: value for name in ("version", "if_version", "running") if (value := getattr(args, name)) is not None
    }
    if args.adapter is not None:
        if args.partial:
            raise Error("--partial is for base weights; an adapter is always pushed whole")
        version = client.push_adapter(args.adapter, args.folder, progress=sys.stderr.isatty(), **options)
        print(f"adapter {_printable(args.adapter)} is at version {version}")
    elif (args.folder / "adapter_config.json").exists():
        raise Error(f"{args.folder} holds an adapter; give it a name with --adapter NAME")
    else:
        options |= {"partial": args.partial, "allow_mismatch": args.allow_mismatch}
        version = client.push_weights(args.folder, progress=sys.stderr.isatty(), **options)
        print(f"the base weights are at version {version}")


def _status(client: Client, args: argparse.Namespace) -> None:
    if args.watch is not None:
        return watch.run(client, args.watch)
    print(json.dumps(client.status(), indent=1, default=_as_json))


def _as_json(value: Any) -> Any:
    """A message as a dict, and a repeated field as a list. Protobuf's own JSON would put 64-bit numbers in quotes."""
    if isinstance(value, Message):
        return {field.name: getattr(value, field.name) for field in value.DESCRIPTOR.fields}
    return list(value)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m moiety", description="Talk to a Moiety engine.")
    commands = parser.add_subparsers(dest="command", required=True)

    command = commands.add_parser("demo", help="serve the bundled model and push an adapter during generation")
    command.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: %(default)s")
    _add_launch_flags(command, ranks=2)

    command = commands.add_parser("generate", aliases=["run-batch"], help="continue text prompts, or run a batch job")
    command.add_argument("prompts", nargs="*", metavar="PROMPT", help="default: each line of standard input")
    command.add_argument("-n", type=int, help="samples of each prompt")
    command.add_argument("--json", action="store_true", help="print whole results, a line each")
    command.add_argument("--stop", action="append", metavar="TEXT", help="a stop string; may be repeated")
    for flag in ("--include-stop-str-in-output", "--add-special-tokens", "--skip-special-tokens", "--fit-context"):
        command.add_argument(flag, action=argparse.BooleanOptionalAction, help="as in docs/python.md")
    batch.add_flags(command)
    request_schema.add_flags(command)
    _add_connection_flags(command, can_launch=True)
    command.set_defaults(run=_generate)

    command = commands.add_parser("chat", help="converse through the model's chat template")
    command.add_argument("--system", metavar="TEXT", help="the system message")
    request_schema.add_flags(command)
    _add_connection_flags(command, can_launch=True)
    command.set_defaults(run=_chat)

    command = commands.add_parser("push", help="push an adapter or base weights from a folder")
    command.add_argument("folder", type=Path)
    command.add_argument("--adapter", metavar="NAME", help="push a PEFT adapter under this name")
    command.add_argument("--partial", action="store_true", help="the folder holds only some base weights")
    command.add_argument("--allow-mismatch", action="store_true", help="its config differs on purpose")
    command.add_argument("--version", type=int, help="default: one more than before")
    command.add_argument("--if-version", type=int, help="refuse unless this is the live version")
    command.add_argument("--running", choices=["finish", "keep", "recompute", "abort"], help="for unfinished requests")
    _add_connection_flags(command, can_launch=False)
    command.set_defaults(run=_push)

    command = commands.add_parser("status", help="print the engine's limits, versions and counters as JSON")
    command.add_argument(
        "--watch",
        type=float,
        nargs="?",
        const=1.0,
        metavar="SECONDS",
        help="keep showing rates and expert load per rank",
    )
    _add_connection_flags(command, can_launch=False)
    command.set_defaults(run=_status)

    commands.add_parser("serve", help="start an engine and its gateway from a `vllm serve` command line")

    command = commands.add_parser("gateway", help="serve the OpenAI HTTP API")
    gateway.add_flags(command)
    _add_connection_flags(command, can_launch=True)
    command.set_defaults(run=gateway.run)
    return parser


def _add_launch_flags(command: argparse.ArgumentParser, *, ranks: int) -> None:
    command.add_argument("--ranks", type=int, default=ranks, help="MPI ranks to start (default: %(default)s)")
    command.add_argument("--engine-args", default="", metavar="FLAGS", help="as in --engine-args='--threads 4'")


def _add_connection_flags(command: argparse.ArgumentParser, *, can_launch: bool) -> None:
    command.set_defaults(model=None, tokenizer=None, ranks=1, engine_args="")
    where = command.add_mutually_exclusive_group()
    where.add_argument("--address", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="default: %(default)s")
    where.add_argument("--ready-file", type=Path, metavar="FILE", help="wait for the engine that writes this file")
    if can_launch:
        where.add_argument("--model", metavar="DIR|HUB_ID", help="start an engine for this command alone")
        _add_launch_flags(command, ranks=1)
        command.add_argument("--tokenizer", metavar="DIR|HUB_ID", help="default: the engine's model folder")
    command.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for --ready-file")
    command.add_argument("--api-key-file", type=Path, metavar="FILE")
    command.add_argument("--admin-key-file", type=Path, metavar="FILE")
    command.add_argument("--ssl-ca-certs", type=Path, metavar="FILE", help="use TLS, trusting these certificates")
    command.add_argument("--ssl-client-certfile", type=Path, metavar="FILE", help="for an engine with mutual TLS")
    command.add_argument("--ssl-client-keyfile", type=Path, metavar="FILE", help="that certificate's private key")
