"""The `vlmkit` command. Each module in `commands/` adds its own."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import metadata

from vlmkit.base.errors import RunError
from vlmkit.cli import commands

_EXAMPLES = """examples:
  vlmkit train recipe=demo
  vlmkit train model.pretrained=HuggingFaceTB/SmolVLM-256M-Instruct data.train=chats.jsonl peft=lora
  vlmkit train recipe=llama4_omni_8b scale=tiny
  vlmkit train recipe=qwen3_vl_8b data.train=chats.jsonl freeze=vision
  vlmkit train recipe=qwen3_vl_32b data.train=chats.jsonl launcher=slurm launcher.partition=gpu
  vlmkit generate runs/demo --image digit.png --prompt "Which digit is this?"
  vlmkit verify recipe=qwen3_vl_30b_a3b parallel=single parallel.ep=2

exit status: 0 done, 1 the run or a check failed, 2 bad usage, config or input"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "vlmkit",
        description="Train vision-language models.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"vlmkit {metadata.version('vlmkit')}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(subparsers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # Recipes use none of Hydra's plugins, and importing one of them takes half a second.
    sys.modules.setdefault("hydra_plugins", None)  # type: ignore[arg-type]
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse stops collecting overrides at a flag.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}; keys are written KEY=VALUE")
    if rest:
        arguments.overrides += rest
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return RunError.exit_status
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        resumes = " The same command resumes from the last checkpoint." * (arguments.command == "train")
        print(f"\nStopped.{resumes}", file=sys.stderr)
        return RunError.exit_status
