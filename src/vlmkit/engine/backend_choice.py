"""Choose the backend before Megatron is imported, as Megatron takes up Transformer Engine wherever it finds it."""

import importlib
import importlib.util
import os
import sys
from dataclasses import replace

import torch

from vlmkit.base.errors import InputError
from vlmkit.base.hardware import visible_gpus
from vlmkit.config.keys import with_keys
from vlmkit.job.job import Job

_FP8_CAPABILITY = (8, 9)
_USUAL_HEADS = {"heads": 32, "kv_heads": 8, "head_size": 128}


def transformer_engine_fault() -> str | None:
    """Return why Transformer Engine cannot be imported, if it cannot."""
    if importlib.util.find_spec("transformer_engine") is None:
        return "Transformer Engine is not installed (it comes with the extra `te`)"
    if _megatron_has_it() is False:
        return "an earlier call in this process loaded Megatron without Transformer Engine"
    try:
        importlib.import_module("transformer_engine.pytorch")
    except Exception as error:  # Its loader raises whatever the linker or its own checks do.
        if "cublas" in str(error).lower():
            return "Transformer Engine needs a newer cuBLAS than torch brings: pip install 'nvidia-cublas>=13.4'"
        return f"Transformer Engine does not import ({str(error).splitlines()[0] if str(error) else type(error)})"
    return None


def attention_kernels() -> str:
    """Say what each backend here takes for packed rows in bf16, at a decoder's usual heads."""
    from vlmkit.parallel.accelerator import Cuda

    has_flash = Cuda.has_flash_attention(torch.bfloat16, _USUAL_HEADS["head_size"])
    flash = "FlashAttention 3" if Cuda.has_flash_attention_3() else "torch's flash attention"
    own = flash if has_flash else "torch's memory-efficient kernel, in fp32"
    if transformer_engine_fault():
        return own
    from vlmkit.nn.transformer_engine import packed_kernel_name

    if name := packed_kernel_name(torch.bfloat16, **_USUAL_HEADS, causal=True):
        return f"{own}; under te, {name}"
    return f"{own}, also under te, which has no kernel for packed rows on this GPU"


def choose_backend(job: Job, in_script: bool = False) -> tuple[Job, str]:
    """Return the job with `model.backend` settled, and the reason. Under `torch`, Transformer Engine is hidden.

    A script may use a GPU after the CPU, and Megatron loads only once, so there it is left in sight if it works.
    """
    config, gpu = job.config, int(os.environ.get("LOCAL_RANK", 0))
    asked, fp8 = config.model.backend, config.train.precision == "fp8"
    if config.launcher.accelerator == "cpu":
        fault = "the run is on CPU"
        hides = not (in_script and visible_gpus()) or bool(transformer_engine_fault())
    elif not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} cannot use the GPUs; see `vlmkit doctor`, or set launcher.accelerator=cpu"
        )
    else:
        with torch.cuda.device(gpu):
            own_linears = "peft=qlora has linears of its own" if job.quantized else None
            fault = "asked for" if asked == "torch" else own_linears or transformer_engine_fault() or ""
        hides = bool(fault)
    if fault and (asked == "te" or fp8):
        key = "model.backend=te" if asked == "te" else "train.precision=fp8"
        raise InputError(f"{key} cannot run: {fault}. Mend that, or use model.backend=torch with bf16")
    if fp8 and torch.cuda.get_device_capability(gpu) < _FP8_CAPABILITY:
        raise InputError(
            f"train.precision=fp8 needs an Ada, Hopper or later GPU, not {torch.cuda.get_device_name(gpu)}; use bf16"
        )
    if hides:
        hide_transformer_engine()
    settled = replace(job, config=with_keys(config, {"model.backend": "torch" if fault else "te"}))
    return settled, "asked for" if asked != "auto" else fault or "Transformer Engine is installed"


def hide_transformer_engine() -> None:
    """Until the command or the library call ends."""
    if not _megatron_has_it():
        for name in ("transformer_engine", "transformer_engine.pytorch", "apex"):
            sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def _megatron_has_it() -> bool | None:
    """None until Megatron is loaded."""
    return getattr(sys.modules.get("megatron.core.extensions.transformer_engine"), "HAVE_TE", None)
