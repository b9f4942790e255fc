"""Parsing shell commands with the parsers of the programs that they name."""

import argparse
import re
import runpy
import sys
import tomllib
from contextlib import suppress
from itertools import takewhile
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
import typer

from manual.pages import ROOT
from manual.settings_checks import (
    check_build,
    check_evaluation,
    check_model,
    check_recipe,
    check_training,
)
from mmicl.api.classify import read_settings
from mmicl.api.predict import Predicting
from mmicl.api.shared.prompts import PromptSettings
from mmicl.cli.main import app
from mmicl.io.config import parse_overrides, validate
from mmicl_data.generators.documents.writing import DocumentsConfig
from mmicl_data.generators.rules.writing import RulesConfig
from mmicl_data.generators.scenes import ScenesConfig
from mmicl_data.generators.writing import TasksConfig

MMICL = typer.main.get_command(app)
SECTIONS = {
    "inspect": PromptSettings,
    "predict": Predicting,
    "scenes": ScenesConfig,
    "tasks": TasksConfig,
    "rules": RulesConfig,
    "documents": DocumentsConfig,
}
SHORT_FOR_SETTINGS = ("shots", "limit", "seed", "workers")


def check_command(words):
    program, *arguments = takewhile(lambda word: word != ">", words)
    if program.startswith("scripts/"):
        _shell_script(program, arguments)
    else:
        assert program in PROGRAMS, f"Nothing checks the program {program}"
        PROGRAMS[program](arguments)


def _mmicl(arguments):
    with suppress(typer.Exit):  # --help and --list print, and end the parsing.
        if arguments[0].startswith("-"):
            MMICL.make_context("mmicl", arguments)
        name, *rest = arguments
        assert name in MMICL.commands, f"mmicl has no command {name}"
        _mmicl_settings(name, MMICL.commands[name].make_context(name, rest).params)


def _mmicl_settings(command, given):
    free = given.get("words") or ()
    names = [word for word in free if "=" not in word]
    words = [*(given.get("overrides") or ()), *(word for word in free if "=" in word)]
    for model in given.get("model") or ():
        check_model(model, parse_overrides(words).get("model", {}))
    if command != "ask":
        words += [f"{key}={given[key]}" for key in SHORT_FOR_SETTINGS if given.get(key) is not None]

    if command == "build":
        check_build(given["source"], words)
    elif command == "train":
        check_training(given["config"], words)
    elif command == "run":
        check_recipe(given["recipe"], [*words, f"data={given['data']}"] if given["data"] else words)
    elif command in ("eval", "score"):
        check_evaluation(given["benchmark"], words)
    elif command == "audit" and names and given["kind"] != "overview":
        check_evaluation(names[0], words)
    elif command in ("classify", "serve"):
        read_settings(parse_overrides(words))
    elif command in SECTIONS:
        validate(SECTIONS[command], parse_overrides(words))
    else:
        assert not words, f"Nothing checks the settings of mmicl {command}"


class Parsed(Exception):
    """Stops a script as soon as it has read its arguments."""


def _parse_as(script, arguments):
    def stopping(parse):
        def parse_and_stop(parser, *given):
            raise Parsed(parse(parser, *given))

        return parse_and_stop

    parser = argparse.ArgumentParser
    with (
        patch.object(parser, "parse_args", stopping(parser.parse_args)),
        patch.object(parser, "parse_intermixed_args", stopping(parser.parse_intermixed_args)),
        patch.object(sys, "argv", [script, *arguments]),
        pytest.raises(Parsed) as stopped,
    ):
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return stopped.value.args[0]


def _training(script, arguments):
    given = _parse_as(script, arguments)
    check_training(given.config, given.overrides)


def _deepspeed(arguments):
    from deepspeed.launcher.runner import parse_args

    given = parse_args(arguments)
    _training(given.user_script, given.user_args)


def _sbatch(arguments):
    script, *rest = [word for word in arguments if not word.startswith("--nodes=")]
    module = re.search(r'python -m (\S+) "\$@"', (ROOT / script).read_text())[1]
    _training(f"{module.replace('.', '/')}/__main__.py", rest)


def _python(arguments):
    script, *rest = arguments
    assert "ArgumentParser" in (ROOT / script).read_text(), f"{script} has no parser to ask"
    with patch.object(sys, "path", [str((ROOT / script).parent), *sys.path]):
        _parse_as(script, rest)


def _shell_script(script, arguments):
    assert (ROOT / script).is_file(), f"{script} does not exist"
    if script == "scripts/quickstart.sh":
        _mmicl(["run", "quickstart", *arguments])


def _pip(arguments):
    (extras,) = re.fullmatch(r"install \.(?:\[(.+)\])?", " ".join(arguments)).groups("")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in filter(None, extras.split(",")):
        assert extra in project["optional-dependencies"], f"There is no extra {extra}"


def _curl(arguments):
    url, served = urlsplit(arguments[-1]), MMICL.commands["serve"].make_context("serve", []).params
    assert url.netloc == f"{served['host']}:{served['port']}", f"{url.netloc} is not served"
    source = "".join(path.read_text() for path in ROOT.glob("mmicl/serve/*.py"))
    assert f'("{url.path}"' in source, f"{url.path} is not served"


PROGRAMS = {
    "mmicl": _mmicl,
    "deepspeed": _deepspeed,
    "sbatch": _sbatch,
    "python": _python,
    "pip": _pip,
    "curl": _curl,
}
