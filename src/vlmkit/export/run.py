"""Write a checkpoint as a Hugging Face folder, check what was written, and only then give it its name."""

import importlib.util
import shutil
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from vlmkit.base.errors import InputError, RunError
from vlmkit.base.files import read_json, update_json
from vlmkit.base.hardware import host_memory
from vlmkit.base.text import Console, counted, shown, table
from vlmkit.engine.inputs import parameter_dtype
from vlmkit.engine.starting_weights import carried_tensors
from vlmkit.export.adapter import ADAPTER_FILE, PeftPlan, adapter_tensors, plan_adapter, write_adapter
from vlmkit.export.card import (
    MERGED_FOUR_BITS,
    SQUARE_EXPERTS,
    Note,
    adapter_notes,
    four_bit_notes,
    model_card,
    model_notes,
)
from vlmkit.export.checks import Outline, largest_difference, our_logits, probe_encoder, probe_job, their_logits
from vlmkit.export.files import model_config, write_generation_config, write_processor
from vlmkit.export.request import Destination, ExportRequest
from vlmkit.export.weights import Snapshot, held_checkpoint, write_shards
from vlmkit.job.job import Job
from vlmkit.job.sources import local_folder, part_sources, source_of
from vlmkit.models.family import read_architecture
from vlmkit.runs.run import Run
from vlmkit.scoring.names import best_figure
from vlmkit.weights.huggingface import PublishedWeights, tensors_named
from vlmkit.weights.stored import StoredWeights

_BASE = "base"
_HOST_SHARE = 0.5  # What the model may take in fp32. Loading and the forward pass need more.


def export(request: ExportRequest, job: Job, destination: Destination, console: Console) -> None:
    """`job` and `destination` are those of the checked request."""
    dtype = getattr(torch, request.dtype) if request.dtype else parameter_dtype(job)
    try:
        with (
            destination.workspace() as workspace,
            held_checkpoint(job.run, request.step, workspace, console.say) as (step, checkpoint),
        ):
            writer = _Export(request, Snapshot(job, checkpoint, dtype), workspace, console)
            destination.commit(writer.folder, writer.run(step))
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RunError(f"cannot write {destination.path} ({reason}); make room or mend the disk") from error
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise RunError("the GPU is full, and a 4-bit base is rounded there; export once it has room") from error
        if not (isinstance(error, MemoryError) or "allocate memory" in str(error)):
            raise
        raise RunError("out of memory, and nothing was written; lower --shard-gb, or add --skip-logits") from error
    console.say(f"Wrote {shown(destination.path)}")


class _Export:
    def __init__(self, request: ExportRequest, snapshot: Snapshot, workspace: Path, console: Console) -> None:
        self.request, self.snapshot, self.job, self.console = request, snapshot, snapshot.job, console
        self.dtype_name = str(snapshot.dtype).removeprefix("torch.")
        # Rounding a merged weight moves the logits, so there our side takes the merged weights too.
        self.probe = probe_job(self.job, with_adapters=request.adapter or snapshot.dtype == torch.float32)
        self.encoder = probe_encoder(self.probe)
        self.config = model_config(self.job, self.encoder, self.dtype_name)
        # A registered family may have no class in transformers.
        self.outline = Outline(self.config, self.job.architecture) if "architectures" in self.config else None
        self.folder = workspace / "export"
        self.folder.mkdir()
        self.notes: list[Note] = []

    def run(self, step: int) -> dict[str, Any]:
        """Return what the folder records of itself."""
        job, snapshot = self.job, self.snapshot
        what = "its LoRA adapter" if self.request.adapter else "LoRA merged" if job.adapters else "all weights"
        self._say("Export", f"step {step:,} of {shown(job.run.path)}: {what}, in {self.dtype_name}")
        if self.request.step == "best":
            self._note_a_better_step(step)
        self._note(model_notes(job, self.encoder))
        if self.request.adapter:
            base, base_dtype = self._write_adapter()
        else:
            self._write_model(self.folder, snapshot.merged)
            base, base_dtype = None, torch.float32
        on_source = bool(job.quantized and base and not base.is_relative_to(self.folder))
        if job.quantized:
            self._note(four_bit_notes(job) if on_source else [] if base else [MERGED_FOUR_BITS])
        card = model_card(job, self.request, step, self.notes)
        (self.folder / "README.md").write_text(card, encoding="utf-8")

        difference = None
        if reason := self._why_no_logits():
            self._say("Logits", f"not compared, as {reason}")
        else:
            held = snapshot.unquantized if on_source else snapshot.unmerged if self.probe.adapters else snapshot.merged
            ours, whose = our_logits(self.probe, self.encoder, held), "the run's"
            if job.quantized and held is not snapshot.unmerged:
                self._say_distance(ours, "on the base as it is published" if on_source else f"in {self.dtype_name}")
                whose = "those"
            difference = largest_difference(ours, their_logits(self.folder, base, base_dtype))
            self._say("Logits", f"{'peft' if base else 'transformers'} gives {whose} within {difference:.1e}")
        versions = {name: metadata.version(name) for name in ("vlmkit", "transformers")}
        return {"run": job.run.path.name, "step": step, "logit_difference": difference, "packages": versions}

    def _say_distance(self, logits: torch.Tensor, where: str) -> None:
        trained = our_logits(probe_job(self.job, with_adapters=True), self.encoder, self.snapshot.unmerged)
        moved = f"{(logits - trained).abs().max():.2g}, where the largest is {trained.abs().max():.2g}"
        self._say("Logits", f"{where}, they differ from the run's by up to {moved}")

    def _say(self, label: str, text: str) -> None:
        self.console.say(table([(label, text)]))

    def _note(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self._say(*note)
            self.notes.append(note)

    def _note_a_better_step(self, step: int) -> None:
        name, sign = best_figure(self.job.config)
        figures = ((line.get(f"val_{name}"), line["step"]) for line in self.job.run.read_metrics() if line["step"])
        ranked = [(sign * figure, at != step, at) for figure, at in figures if figure is not None]
        if (best := min(ranked)[-1]) != step:
            self._say("Note", f"step {best:,} validated better but is not saved; checkpoint.keep_best keeps it")

    def _write_model(self, folder: Path, stored: StoredWeights) -> None:
        architecture, dtype = self.job.architecture, self.snapshot.dtype
        carried, free = self._carried(), shutil.disk_usage(self.folder).free
        size = architecture.parameters * dtype.itemsize + sum(tensor.nbytes for tensor in carried.values())
        if size > free > 0:  # Some network file systems report none.
            raise RunError(f"the weights take {_bytes(size)}, and OUT_DIR's disk has {_bytes(free)} free; make room")
        folder.mkdir(exist_ok=True)
        update_json(folder / "config.json", self.config if carried else architecture.without_carried(self.config))
        write_processor(folder, self.encoder, self.job.run.processor)
        write_generation_config(folder, self.encoder, self.job.run.processor)
        if transpose := bool(self.outline and self.outline.misreads_published_experts):
            self._note([SQUARE_EXPERTS])
        most_entries = self.request.shard_bytes // dtype.itemsize
        with self._bar("writing") as bar:
            count = write_shards(folder, architecture.weights, stored, carried, most_entries, transpose, bar.update)
        self._read_back(folder, stored, carried)
        files = counted(count, "file")
        self._say("Weights", f"{architecture.parameters:,} parameters, {_bytes(size)} in {files}; read back unchanged")

    def _carried(self) -> dict[str, torch.Tensor]:
        """A source that is out of reach must not keep the trained weights from their owner."""
        try:
            carried = carried_tensors(self.job)
        except InputError as error:
            self._say("Left out", f"{', '.join(self.job.architecture.carried_globs)}, which do not train: {error}")
            return {}
        if carried:
            self._say("Carried", f"{counted(len(carried), 'tensor')} that did not train, such as {min(carried)}")
        return carried

    def _read_back(self, folder: Path, stored: StoredWeights, carried: dict[str, torch.Tensor]) -> None:
        """As a later run would import it, and against the checkpoint rather than what was kept from writing."""
        weights = read_architecture(read_json(folder / "config.json")).weights
        try:
            written = PublishedWeights(folder, weights, carried)
        except InputError as error:
            raise _misread(str(error).partition(";")[0]) from None
        copies = tensors_named(folder, carried)
        for name, tensor in carried.items():
            if name not in copies or not torch.equal(copies[name], tensor):
                raise _misread(f"{name} differs")
        with self._bar("reading") as bar:
            for key, weight in self.job.architecture.weights.items():
                if not torch.equal(written.read(key), stored.read(key)):
                    raise _misread(f"{weight.name} differs")
                bar.update(weight.size)

    def _bar(self, doing: str) -> "tqdm[Any]":
        shape = f"{doing} |{{bar:20}}| {{percentage:.0f}}% {{elapsed}}<{{remaining}}"
        total, hidden = self.job.architecture.parameters, not self.console.interactive
        return tqdm(total=total, file=self.console.out, bar_format=shape, ascii=" =", disable=hidden, leave=False)

    def _write_adapter(self) -> tuple[Path, torch.dtype]:
        """Return the base's folder, and the precision in which the adapter is to meet it."""
        snapshot, source = self.snapshot, str(self.job.config.model.pretrained)
        assert self.outline, "the request's check refuses an adapter that transformers cannot run"
        plan = plan_adapter(self.job, self.outline)
        self._note(adapter_notes(self.job, plan))
        revision = None
        if reason := self._why_own_base(plan, self.outline):
            self._say("Base", f"goes to {shown(self.request.out / _BASE)}, as {reason}")
            self._write_model(self.folder / _BASE, snapshot.unmerged)
            name, base = str(self.request.out.resolve() / _BASE), (self.folder / _BASE, torch.float32)
        else:
            self._say("Base", shown(source))
            revision = source_of(self.job.config.model, "pretrained").revision
            trained_in = parameter_dtype(self.job)  # Our side rounds the base to that, and then to the export's.
            name, base = source, (_base_folder(self.job), snapshot.dtype if trained_in == torch.float32 else trained_in)
        write_processor(self.folder, self.encoder, self.job.run.processor, is_adapter=True)
        write_adapter(self.folder, snapshot, plan, self.outline, name, revision)
        with safe_open(self.folder / ADAPTER_FILE, "pt") as written:
            for key, tensor in adapter_tensors(snapshot, plan, self.outline):
                if not torch.equal(written.get_tensor(key), tensor):
                    raise _misread(f"{key} differs")
        self._say("Adapter", f"{_bytes((self.folder / ADAPTER_FILE).stat().st_size)}; read back unchanged")
        return base

    def _why_own_base(self, plan: PeftPlan, outline: Outline) -> str | None:
        model = self.job.config.model
        if not model.pretrained or {source.name for source in part_sources(model).values()} != {model.pretrained}:
            return "the run did not start from one Hugging Face model"
        if Run.find(model.pretrained):
            return "the run started from another run"
        if read_architecture(read_json(_base_folder(self.job) / "config.json")) != self.job.architecture:
            return "model.overrides changed the model"
        if plan.left_over:
            return f"{plan.left_over[0].name} trained, and no adapter of peft's can hold it"
        return "transformers can misread its square experts" if outline.misreads_published_experts else None

    def _why_no_logits(self) -> str | None:
        needed = 4 * self.job.architecture.parameters
        if not self.request.compare_logits:
            return "--skip-logits is set"
        if feature := self.job.architecture.beyond_transformers:
            return f"transformers' model has no {feature}"
        if needed > _HOST_SHARE * host_memory():
            return f"the model takes {_bytes(needed)} in fp32, more than half of this machine's {_bytes(host_memory())}"
        return "peft is not installed" if self.request.adapter and not importlib.util.find_spec("peft") else None


def _base_folder(job: Job) -> Path:
    return local_folder(source_of(job.config.model, "pretrained"), ["config.json"])


def _misread(how: str) -> RunError:
    return RunError(f"the export does not read back as it was written: {how}. Check the disk, and run again")


def _bytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
