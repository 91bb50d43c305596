"""Figures, as the terminal and the report spell them."""

from collections.abc import Mapping, Sequence

from vlmkit.base.text import counted
from vlmkit.scoring.names import is_scorer, is_share
from vlmkit.scoring.sheet import Sheet
from vlmkit.scoring.statistics import Change, Estimate

_COUNTS = {"cut": "cut", "skipped_samples": "skipped"}
_NEARLY_ALL, _STEPS_TO_JUDGE_BY = 0.9, 20


def spelled(name: str, value: float) -> str:
    return f"{value:.1%}" if is_share(name) else f"{value:.4f}"


def interval(name: str, of: Estimate) -> str:
    return "" if of.low is None or of.high is None else f"{spelled(name, of.low)} to {spelled(name, of.high)}"


def in_words(found: Change) -> str:
    if not found.better + found.worse:
        return "no change"
    chance = "p < 0.001" if found.p < 0.001 else f"p = {found.p:.2g}"
    return f"{found.verdict}, by more than noise ({chance})" if found.verdict else f"within noise ({chance})"


def describe_results(results: Mapping[str, float]) -> str:
    names = ["loss", *filter(is_scorer, results)]
    figures = ", ".join(
        f"{name.replace('exact_match', 'exact match')} {spelled(name, results[name])}" for name in names
    )
    counts = "".join(f", {results[name]:,} {word}" for name, word in _COUNTS.items() if results.get(name))
    return f"{figures} on {results['samples']:,} samples{counts}"


def learns_nothing(equal_shares: Sequence[float]) -> str | None:
    """Takes each step's share of groups whose answers all earned the same."""
    recent = equal_shares[-_STEPS_TO_JUDGE_BY:]
    if not recent or (share := sum(recent) / len(recent)) < _NEARLY_ALL:
        return None
    return (
        f"in the last {counted(len(recent), 'step')}, {share:.0%} of the groups had equal rewards, so the run is "
        "learning nothing from them. If all answers are wrong, tune on examples first or give partial credit; if all "
        "are right, use harder prompts."
    )


def before_and_after(before: Sheet, after: Sheet) -> str:
    """Two lines, of the first figure that both have."""
    if not (changes := after.changes_from(before)):
        return "Before and after were judged on other samples; `vlmkit eval RUN_DIR --step 0` judges the start again."
    name, found = next(iter(changes.items()))

    def line(of: Estimate, step: int) -> str:
        within = f" ({interval(name, of)})" if of.low is not None else ""
        return f"{name} {spelled(name, of.mean)}{within} on {counted(of.count, 'sample')}, at step {step:,}"

    return f"Before: {line(found.before, before.step)}\nAfter:  {line(found.after, after.step)}: {in_words(found)}"
