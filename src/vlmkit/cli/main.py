"""The `vlmkit` command. Each module in `commands/` adds its own."""

import argparse
import dataclasses
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from datetime import datetime
from importlib import metadata

from omegaconf import OmegaConf

from vlmkit.base.errors import InputError, RunError, way_out
from vlmkit.cli import commands
from vlmkit.config.compose import compose, unresolved
from vlmkit.config.files import as_literal
from vlmkit.config.keys import value_at

_EXAMPLES = """examples:
  vlmkit train recipe=demo
  vlmkit train model.pretrained=HuggingFaceTB/SmolVLM-256M-Instruct data.train=chats.jsonl peft=lora
  vlmkit train recipe=llama4_omni_8b scale=tiny
  vlmkit train recipe=qwen3_vl_8b data.train=chats.jsonl freeze=vision
  vlmkit train recipe=qwen3_vl_32b data.train=chats.jsonl launcher=slurm launcher.partition=gpu
  vlmkit eval runs/demo 'eval.scorers=[exact_match,cer]' --predictions answers.jsonl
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


def _print_config(arguments: argparse.Namespace) -> int:
    words, package = arguments.overrides, arguments.package
    tree = as_literal(dataclasses.asdict(compose(words).config)) if arguments.resolve else unresolved(words)
    if package and not isinstance(tree := value_at(tree, package), dict):
        raise InputError(f"--package {package} is no group of keys; name one, such as optim")
    print(f"# @package {package}\n" if package else "", OmegaConf.to_yaml(tree), sep="", end="")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    OmegaConf.register_new_resolver("now", datetime.now().strftime, replace=True)  # One moment for a whole sweep.
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)  # argparse stops collecting overrides at a flag.
    if rest and (not hasattr(arguments, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}; keys are written KEY=VALUE")
    if hasattr(arguments, "overrides"):
        arguments.overrides += [*rest, *(getattr(arguments, "words", None) or ())]
    if hasattr(arguments, "cfg") and not arguments.cfg and (arguments.resolve or arguments.package):
        parser.error("--resolve and --package go with --cfg job")
    try:
        if hasattr(arguments, "expand"):
            arguments.overrides = arguments.expand(arguments.overrides)
        status: int = _print_config(arguments) if getattr(arguments, "cfg", None) else arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return RunError.exit_status
    except RunError as error:
        return error.show()
    except OSError as error:  # The machine's state, wherever it was met.
        return RunError(f"{error}. {way_out(error) or 'Check that path, its owner and its disk.'}").show()
    except KeyboardInterrupt:
        resumes = " The same command resumes from the last checkpoint." if arguments.command == "train" else ""
        resumes += " The same command goes on from the answers so far." if arguments.command == "eval" else ""
        print(f"\nStopped.{resumes}", file=sys.stderr)
        return RunError.exit_status
