"""`python -m moiety generate --input FILE --output FILE`: batch jobs over text, chats and OpenAI's batch files."""

import argparse
import asyncio
import sys
from collections.abc import Callable
from pathlib import Path

from moiety import gateway
from moiety.batch.job import BatchJob, Stopped
from moiety.batch.request_file import RequestFile
from moiety.batch.result_file import ResultFile
from moiety.client import Client
from moiety.errors import Error
from moiety.request_schema import RequestFields

_RESUMABLE_STATUS = 75  # As that of `moiety generate`.


def add_flags(command: argparse.ArgumentParser) -> None:
    group = command.add_argument_group("batch jobs")
    add = group.add_argument
    add("-i", "--input", "--input-file", type=Path, metavar="FILE", help="JSON lines, or a .txt of one prompt a line")
    add("-o", "--output", "--output-file", type=Path, metavar="FILE", help="gets the results as JSON lines")
    add("--served-model-name", metavar="NAME", help="the `model` by which an OpenAI batch file means the base model")
    add = group.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="complete an output that was begun")
    add("--overwrite", action="store_true", help="replace an output that exists")


def is_requested(args: argparse.Namespace) -> bool:
    return bool(args.input or args.output or args.resume or args.overwrite or args.served_model_name)


def run(args: argparse.Namespace, defaults: RequestFields, connect: Callable[[], Client]) -> int:
    """Returns the exit status. The files are checked before `connect`, which may have to load a model."""
    if args.prompts or not (args.input and args.output):
        raise Error("a batch job needs both --input and --output, and takes no prompts on the command line")
    if args.output.exists() and args.output.samefile(args.input):
        raise Error(f"--output is the input file, {args.output}")
    with (
        RequestFile(args.input, defaults) as requests,
        ResultFile(args.output, resume=args.resume, overwrite=args.overwrite) as results,
    ):
        results.check_same_requests(requests)
        if requests.needs_gateway:
            gateway.require_packages()
        with connect() as client:
            job = BatchJob(client, requests, results, args.served_model_name or args.model)
            try:
                asyncio.run(job.run())
            except Stopped as stopped:
                print(f"moiety: stopped by {stopped}; --resume continues from here", file=sys.stderr)
                return _RESUMABLE_STATUS
    earlier = f"; {job.resumed} more were already there" if job.resumed else ""
    print(f"moiety: answered {requests.count - job.resumed} requests in {args.output}{earlier}", file=sys.stderr)
    if job.failures:
        line, cause = min(job.failures)
        raise Error(
            f"{len(job.failures)} of {requests.count} requests failed, and have an error in {args.output}; "
            f"the first is line {line}: {cause}"
        )
    return 0
