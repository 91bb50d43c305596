"""What is compared between a release and today's code. tools/pin-release records with these same functions."""

import json
import re
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

GENERATE = ("--input", "chats/chats.jsonl", "--max-new-tokens", "6")
_FIGURES = ("step", "loss", "aux_loss", "grad_norm", "lr", "samples", "supervised_tokens", "val_loss", "val_samples")


def figures(run):
    """The lines of a run's metrics, without what depends on the clock."""
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{name: line[name] for name in _FIGURES if name in line} for line in lines]


def tensor_sums(folder):
    """Each element has a weight of its own, so order counts. A hash would not allow for a merge's rounding."""
    sums = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            weights = torch.arange(tensor.numel(), dtype=torch.float64).cos()
            sums[f"{name} {tensor.dtype} {list(tensor.shape)}"] = float(tensor.double().flatten() @ weights)
    return sums


def export_settings(folder):
    (path,) = (path for name in ("config.json", "adapter_config.json") for path in Path(folder).glob(name))
    return {key: value for key, value in _flat(json.loads(path.read_text())) if "transformers_version" not in key}


def generated_tokens(out):
    return [json.loads(line)["tokens"] for line in out.splitlines()]


def resolved_configs(out):
    """The configs that `train --dry-run` printed, by dotted keys."""
    return [dict(_flat(config)) for config in yaml.safe_load_all(out)]


def options(usage):
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", usage)))


def _flat(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _relative(f"{prefix}{key}"), _relative(value)


def _relative(value):
    return value.replace(str(Path.cwd()), ".") if isinstance(value, str) else value
