"""`vlmkit generate`."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.cli.commands import add_command
from vlmkit.config.files import typed_path
from vlmkit.data.paths import checked_path, is_hub_dataset, is_url
from vlmkit.inference.loading import load_job
from vlmkit.inference.options import Options
from vlmkit.launch.output import copy_of, output_to
from vlmkit.resolve.loading import loading_job

_STDIN = Path("/dev/stdin")


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "generate", generate, "Answer a prompt, or a file of them.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub id")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="such as data.max_pixels=262144 or model.revision=v1")
    add("--prompt", metavar="TEXT", help="the question; <image> and <video> mark where media go")
    add("--image", action="append", default=[], metavar="FILE", help="repeatable")
    add("--video", action="append", default=[], metavar="FILE", help="repeatable")
    add("--system", metavar="TEXT", help="a system turn before the question")
    add("--input", metavar="FILE", help="many prompts, as data.train takes them, or - for stdin; prints JSON lines")
    add("--step", metavar="N", help="a run's checkpoint: a number or best (default: the latest)")
    add("--dtype", metavar="bf16|fp32", help="default: bf16 on a GPU, fp32 on CPU")
    add("--max-new-tokens", type=int, default=Options.max_new_tokens, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help="sample at this temperature (default: greedy)")
    add("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to this share")
    add("--top-k", type=int, metavar="K", help="sample from this many of the likeliest tokens")
    add("--seed", type=int, metavar="N", help="makes sampling repeatable")
    add(
        "--batch-size", type=int, default=Options.batch_size, metavar="N", help="answers at once (default: %(default)s)"
    )
    add("--special-tokens", action="store_true", help="show them in answers, such as the marks around a box")
    add("--thinking", action=argparse.BooleanOptionalAction, help="reason first, or not, if the model can do both")


def generate(arguments: argparse.Namespace) -> int:
    options = Options(**{name: getattr(arguments, name) for name in vars(Options())})
    asked = _file(arguments) if arguments.input is not None else _prompt(arguments)
    job, checkpoint = loading_job(arguments.model, arguments.step, arguments.dtype, arguments.overrides)
    pipe = arguments.input if isinstance(asked, Path) and (asked.is_fifo() or asked == _STDIN) else None
    with contextlib.ExitStack() as stack:
        if pipe and isinstance(asked, Path):
            asked = stack.enter_context(_copied(asked))
        out, notes = stack.enter_context(copy_of(sys.stdout)), stack.enter_context(copy_of(sys.stderr))
        stack.enter_context(output_to(Path(os.devnull)))
        model = load_job(job, checkpoint)
        from vlmkit.inference.commands import answer_file, answer_prompt
        from vlmkit.parallel.busy_cores import yielding_cores

        if job.config.launcher.accelerator == "cpu":
            stack.enter_context(yielding_cores())
        if isinstance(asked, Path):
            answer_file(model, asked, pipe, options, out, notes)
        else:
            answer_prompt(model, asked, options, out, notes)
    return 0


def _file(arguments: argparse.Namespace) -> Path:
    for name in ("prompt", "image", "video", "system"):
        if getattr(arguments, name):
            raise InputError(f"--input and --{name} are both given; write the {name} into the file's lines")
    if is_hub_dataset(arguments.input):
        return Path(arguments.input)
    path = _STDIN if arguments.input == "-" else typed_path("--input", arguments.input)
    if path == _STDIN and os.isatty(0):
        raise InputError(f"--input {arguments.input} reads a pipe, and there is none; give a file, or pipe one in")
    return path if path == _STDIN or path.is_fifo() else checked_path(arguments.input, "--input")


@contextlib.contextmanager
def _copied(pipe: Path) -> Iterator[Path]:
    """Readers look at a file's start before they read it, and Parquet's at its end."""
    with tempfile.NamedTemporaryFile(suffix=pipe.suffix) as copy:
        try:
            with os.fdopen(0, "rb", closefd=False) if pipe == _STDIN else pipe.open("rb") as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
        except OSError as error:
            raise InputError(f"--input cannot be copied to {copy.name} ({error.strerror}); give a file") from None
        yield Path(copy.name)


def _prompt(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return it as a sample of a training file. Media alone get the caption prompt."""
    if not (arguments.prompt or arguments.image or arguments.video):
        raise InputError("there is nothing to answer; add --prompt TEXT, or --input FILE")
    media = {f"{kind}s": [_media(kind, name) for name in getattr(arguments, kind)] for kind in ("image", "video")}
    if arguments.system == "" and arguments.prompt:  # It keeps a template from writing its own, and a key would not.
        return {"messages": [{"role": "system", "content": ""}, {"role": "user", "content": arguments.prompt}]} | media
    return {"prompt": arguments.prompt, "system": arguments.system} | media


def _media(kind: str, name: str) -> Path:
    if is_url(name):
        raise InputError(f"--{kind} {name} is a URL; download it and give its path")
    if not (path := typed_path(f"--{kind}", name)).is_file():
        raise InputError(f"--{kind} {name}: there is no file {path}; check the path")
    return path
