"""From flags to settings and load options, without a model."""

import pytest
from click.testing import CliRunner

from forerun.cli.flags import DEFAULT_MODEL, ModelFlags, read_settings
from forerun.cli.main import app
from forerun.settings.call import SETTINGS
from forerun.settings.declaration import COMMANDS


def read(command, *words):
    with app.commands[command].make_context(command, list(words)) as context:
        return read_settings(context.params), ModelFlags.read(context.params, context.params.get("name"))


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_a_flag_that_is_not_given_leaves_its_setting_to_the_checkpoint(command):
    assert read(command, *["in", "-o", "out"] * (command == "batch")) == ({}, ModelFlags(DEFAULT_MODEL))


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("--top-k 0 --temperature 0 --seed -1", {"top_k": 0, "temperature": 0.0, "seed": -1}),
        (
            "--speculate --no-thinking --ignore-eos",
            {"speculate": True, "thinking": False, "ignore_eos": True},
        ),
        ("--stop a --stop 1 --stop-token-ids 2", {"stop": ("a", "1"), "stop_token_ids": (2,)}),
        ("--logit-bias 1=-5 --logit-bias 2=.5", {"logit_bias": {1: -5.0, 2: 0.5}}),
        ('--schema {} --chat-template-kwargs {"a":1}', {"schema": {}, "chat_template_kwargs": {"a": 1}}),
        ("--tool-choice none --rule rejection", {"tool_choice": "none", "rule": "rejection"}),
    ],
)
def test_each_form_of_flag_gives_its_settings_value(words, settings):
    assert read("generate", *words.split())[0] == settings


def test_the_model_may_be_an_argument_and_no_speculate_loads_no_drafter():
    _, loading = read("serve", "a/b", "--draft", "c/d", "--no-speculate", "--cache-gb", "2")
    assert loading == ModelFlags("a/b", cache_gb=2, draft="lookup")


@pytest.mark.parametrize("command", app.commands)
def test_the_help_shows_each_setting_that_names_the_command(command):
    page = CliRunner().invoke(app, [command, "--help"], terminal_width=200).output
    for setting in SETTINGS.values():
        assert (setting.help in page) == (command in setting.commands)
