"""The figures that a config asks for, and which way is better for each."""

from vlmkit.base.errors import InputError, alternatives, suggestion
from vlmkit.config.objectives import method_of, objective_keys
from vlmkit.config.schema import Config, EvalConfig

BUILT_IN = (
    *("exact_match", "normalized_match", "choice", "anls", "relaxed_accuracy", "vqa_accuracy", "cer"),
    *("json_fields", "box_iou"),
)
PARSED = "_parsed"  # After a scorer's name: the share of answers that it could read.
ROLLOUT_DETAILS = ("reward_std", "completion_length", "cut_share", "equal_share")
_OBJECTIVES_SHARES = ("ranked_rightly", "reward_accuracy", "cut_share", "equal_share")
# The other keys of a result, and of a line of predictions.
_TAKEN = (
    *("loss", "samples", "supervised_tokens", "skipped_samples", "weights", "intervals", "errors", "step", "key"),
    *("source", "prompt", "answer", "reasoning", "expected", "references", "cut"),
)


def scorer_targets(config: EvalConfig) -> dict[str, str]:
    """Return each scorer as it was typed, by the name of its figure."""
    targets = {_last_name(target): target for target in config.scorers}
    if config.generate or (config.predictions and not targets):
        targets.setdefault("exact_match", "exact_match")
    return targets


def only_matches(config: EvalConfig) -> bool:
    """Under `eval.generate` alone, nobody reads the rest of an answer that has gone wrong."""
    return not (config.scorers or config.predictions)


def lower_is_better(config: EvalConfig) -> list[str]:
    return ["loss", "cer", *map(_last_name, config.lower_is_better)]


def best_figure(config: Config) -> tuple[str, int]:
    """Return the figure that `best` goes by, and the sign that makes its best value the least."""
    usual = "reward" if method_of(config) == "grpo" else "loss"  # Its loss is near zero for any model.
    name = (config.checkpoint.best_by or usual).removeprefix("val_")
    return name, 1 if name in lower_is_better(config.eval) else -1


def headline(config: Config) -> str:
    """The figure that says whether the model got better."""
    if config.checkpoint.best_by:
        return best_figure(config)[0]
    return next(iter((*scorer_targets(config.eval), *_of_objective(config))), "loss")


def _of_objective(config: Config) -> tuple[str, ...]:
    return keys.figures if (keys := objective_keys(config)) else ()


def is_share(name: str) -> bool:
    """A user's scorer may have any scale."""
    return name.partition(".")[0].removesuffix(PARSED) in (*BUILT_IN, *_OBJECTIVES_SHARES)


def is_scorer(name: str) -> bool:
    """Whether a result is a scorer's own mean, and not a count, the loss or one of its details."""
    return not (name in (*_TAKEN, *ROLLOUT_DETAILS) or "." in name or (is_share(name) and name.endswith(PARSED)))


def check_scorer_names(key: str, targets: list[str]) -> None:
    names = list(map(_last_name, targets))
    for target, name in zip(targets, names, strict=True):
        if target == name and name not in BUILT_IN:
            raise InputError(f"{key}: there is no scorer {name}; {suggestion(name, BUILT_IN)} (or module.function)")
        if names.count(name) > 1 or name in _TAKEN:
            raise InputError(f"{key}: the name {name} is in use already; list it once, or rename the function")


def check_best_figure(config: Config) -> None:
    name, targets = best_figure(config)[0], [*scorer_targets(config.eval), *_of_objective(config)]
    if name != "loss" and name.partition(".")[0].removesuffix(PARSED) not in targets and name not in targets:
        raise InputError(
            f"checkpoint.best_by={name} is no figure of this run; add its scorer to eval.scorers, "
            f"or use {alternatives(['loss', *targets])}"
        )
    for name in config.eval.lower_is_better:
        if _last_name(name) not in targets:
            raise InputError(f"eval.lower_is_better names {name}, which is not in eval.scorers; correct it")


def _last_name(target: str) -> str:
    return target.rpartition(".")[2]
