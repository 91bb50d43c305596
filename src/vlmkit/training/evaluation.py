"""One rank's part in `eval`."""

import hashlib
import math
from pathlib import Path
from typing import Any

from vlmkit.base.errors import InputError
from vlmkit.base.text import Console, shown, table
from vlmkit.data.conversation import printable
from vlmkit.engine import summary
from vlmkit.engine.feature_cache import feature_lines
from vlmkit.engine.ranks import connected, from_all, newest_sound_step, shared_damage
from vlmkit.engine.starting_weights import BaseWeights
from vlmkit.engine.steps import StepFunctions, build_objective
from vlmkit.inference.journal import Journal
from vlmkit.inference.validation import Validation
from vlmkit.job.job import Job, check_same, check_same_model, model_identity
from vlmkit.job.sources import part_sources
from vlmkit.runs.checkpoint_files import read_state
from vlmkit.scoring.names import only_matches
from vlmkit.scoring.panel import Panel
from vlmkit.scoring.sheet import Sheet
from vlmkit.scoring.wording import describe_results, interval, spelled
from vlmkit.training.data_module import ChatDataModule
from vlmkit.training.module import VisionLanguageModule
from vlmkit.training.trainer import validating_trainer


def evaluate(job: Job, console: Console, backend_reason: str) -> dict[str, Any]:
    build_objective(job.config)  # To refuse a bad one before data and weights are read.
    Panel(job.config.eval)
    with connected(job):
        checkpoint = _checkpoint(job, console)
        data, base = ChatDataModule(job, ("val",), console.say), BaseWeights(job, checkpoint)
        module = VisionLanguageModule(job, data, base.fill(), StepFunctions())
        if console.is_first_rank:
            module.journal = Journal(_identity(data, checkpoint, base), job.config.eval.predictions, console.say)
        lines = summary.model_lines(job, checkpoint, backend_reason) + data.summary()
        console.say(table(lines + feature_lines(data, StepFunctions())))
        validating_trainer(module, console).validate(module, datamodule=data, ckpt_path=checkpoint, verbose=False)
        validation = module.validation
        details = from_all(_conclude(job, validation, module.journal, console) if module.journal else {})[0]
    results = {name: None if math.isnan(value) else value for name, value in validation.results.items()}
    if skipped := data.unreadable_validation_samples + validation.results.get("skipped_samples", 0):
        results["skipped_samples"] = skipped
    sources = dict.fromkeys(source.name for source in part_sources(job.config.model).values())
    return results | details | {"weights": str(checkpoint or " + ".join(sources))}


def _checkpoint(job: Job, console: Console) -> Path | None:
    wanted = job.config.eval.step
    if not (step := newest_sound_step(job.run, console.say) if wanted is None else int(wanted)):
        return None
    checkpoint = job.run.checkpoint(step)
    if wanted and (found := shared_damage(checkpoint)):
        raise InputError(f"{checkpoint} is damaged: {found}. Restore it, or choose another step")
    check_same(checkpoint, model_identity(job), prefix="model.")
    check_same_model(job, checkpoint)
    return checkpoint


def _identity(data: ChatDataModule, checkpoint: Path | None, base: BaseWeights) -> list[Any]:
    """All that the answers depend on, but for the rounding of a layout."""
    config, corpus = data.job.config, data.val_corpus
    assert corpus
    return [
        [checkpoint and read_state(checkpoint)["crc32"], base.stamps(), model_identity(data.job), config.train.seed],
        [corpus.digest, hashlib.sha256(corpus.questions()).hexdigest(), data.encoder.fingerprint()],
        [config.data.fast_decode, config.train.precision, config.eval.max_new_tokens, only_matches(config.eval)],
    ]


def _has_answers(job: Job, step: int) -> bool:
    """Whether an earlier evaluation has left some, which losses alone must not replace."""
    try:
        return any("answer" in each.texts for each in Sheet.read(job.run.sheet("eval", step)).entries.values())
    except InputError:
        return False


def _conclude(job: Job, validation: Validation, journal: Journal, console: Console) -> dict[str, Any]:
    """Write and print what the first rank knows, and return what the result has of it."""
    config, faults = job.config.eval, list(validation.faults())
    journal.finish(validation.answered.values(), is_needed_again=bool(faults))
    estimates = {name: validation.sheet.estimate(name) for name in validation.sheet.figures}
    rows = [
        (printable(name), spelled(name, of.mean), interval(name, of), f"{of.count:,}") for name, of in estimates.items()
    ]
    if rows:
        console.say(f"\n{table([('Figure', 'Mean', ' 95% interval', ' Samples'), *rows], right={1, 2, 3})}\n")
    lines = [("Warning", warning) for warning in validation.warnings()]
    lines += [("Answers", shown(config.predictions))] if config.predictions else []
    if config.keep_scores and estimates and (validation.answered or not _has_answers(job, validation.sheet.step)):
        try:
            validation.keep_scores("eval")
        except OSError as error:
            lines.append(
                ("Warning", f"{shown(job.run.path)} cannot be written ({error.strerror}), so its report lacks this")
            )
    console.say(table([*lines, ("Result", describe_results(validation.results))]))
    intervals = {name: {"count": of.count, "low": of.low, "high": of.high} for name, of in estimates.items()}
    return {"intervals": intervals} | ({"errors": faults} if faults else {})
