"""A release's command lines, config keys, recipes and Python examples keep their meaning."""

import runpy
import shlex

import pytest

from tests.release.observations import figures, options, resolved_configs
from tests.support.commands import vlmkit
from tests.support.ranks import run_alone


def test_a_command_line_resolves_to_the_same_values(line, command_lines):
    outcome = vlmkit("train", "--dry-run", *shlex.split(line))
    assert outcome.status == 0, outcome.err
    for config, own in zip(resolved_configs(outcome.out), command_lines["train"][line], strict=True):
        expected = command_lines["usual"] | own
        assert {key: config.get(key, "<no such key>") for key in expected} == expected


def test_each_command_keeps_its_options(command_lines):
    for command, expected in command_lines["options"].items():
        assert set(options(vlmkit(*command.split(), "--help").out)) >= set(expected), command


def test_the_python_examples_run():
    def run():
        names = runpy.run_path("python_examples.txt")
        config = names["vlmkit"].compose("recipe=demo", "model.overrides.model_type=my_vl")
        return names["answer"].tokens, config.model.architecture["model_type"]

    tokens, model_type = run_alone(run)
    assert 1 <= len(tokens) <= 4 and model_type == "my_vl"
    plain, halved = (figures(f"runs/{name}")[0]["loss"] for name in ("first", "second"))
    assert halved == pytest.approx(plain / 2, rel=1e-2) and halved != plain / 2  # The images have noise too.
