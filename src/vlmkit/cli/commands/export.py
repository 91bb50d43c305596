"""`vlmkit export`."""

import argparse
import sys
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.cli.commands import add_command
from vlmkit.config.files import typed_path
from vlmkit.export.request import DTYPES, ExportRequest, checked
from vlmkit.launch.output import quiet_console


def register(subparsers: Any) -> None:
    parser = add_command(subparsers, "export", export, "Write a checkpoint as a Hugging Face folder, and check it.")
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--step", metavar="N|best", help="best has the lowest validation loss (default: the latest)")
    parser.add_argument(
        "--dtype", choices=[*DTYPES, *DTYPES.values()], metavar="|".join(DTYPES), help="default: the run's"
    )
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapter for peft, and do not merge it")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export in OUT_DIR")
    parser.add_argument("--shard-gb", type=float, default=5, metavar="GB", help="the size of each file (default: 5)")
    parser.add_argument("--skip-logits", action="store_true", help="never load the whole model to compare its logits")


def export(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.shard_gb < 1e6:
        raise InputError(f"--shard-gb {arguments.shard_gb:g} must be a size in gigabytes, such as 5")
    request = ExportRequest(
        run_dir=typed_path("RUN_DIR", arguments.run_dir).resolve(),
        out=typed_path("OUT_DIR", arguments.out_dir),
        step=arguments.step,
        dtype=DTYPES.get(arguments.dtype, arguments.dtype),
        adapter=arguments.adapter,
        overwrite=arguments.overwrite,
        shard_bytes=round(arguments.shard_gb * 1e9),
        compare_logits=not arguments.skip_logits,
    )
    job, destination = checked(request)
    with quiet_console(sys.stdout) as console:
        from vlmkit.engine.backend_choice import hide_transformer_engine

        hide_transformer_engine()  # Before Megatron is imported.
        from vlmkit.export.run import export as export_run

        export_run(request, job, destination, console)
    return 0
