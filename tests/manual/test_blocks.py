"""Each block and command of the manual is parsed against the real commands and settings."""

import json
import tomllib
from pathlib import Path

import pytest
import yaml

from helpers import save_text
from manual.pages import PAGES, blocks, broken_links, code_spans, commands
from manual.python_checks import check_python
from manual.settings_checks import check_evaluation, check_recipe, stand_in
from manual.shell_checks import PROGRAMS, check_command
from mmicl.io.config import validate
from mmicl_data.build.config import DataConfig

BLOCKS = [block for page in PAGES for block in blocks(page)]
IN_PROSE = sorted(
    {text for page in PAGES for text in code_spans(page) if text.startswith("mmicl ")}
)
PLACEHOLDERS = {"KIND": "shuffle", "BENCHMARK": "table", "COMMAND": "eval"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check_shell(text):
    for words in commands(text):
        check_command([PLACEHOLDERS.get(word, word) for word in words])


def check_yaml(text):
    values, name = yaml.safe_load(text), str(save_text(Path("block.yaml"), text))
    if "runs" in values:
        check_evaluation(name, [])
    elif values.keys() & {"phases", "arms", "stage2"}:
        check_recipe(name, [])
    else:
        assert "sources" in values, "Nothing checks this kind of YAML file"
        for source in values["sources"].values():
            source["path"] = stand_in(source["path"])
        validate(DataConfig, values)


def check_text(text):
    """A diagram or a transcript."""
    starts = {line.split()[0] for line in text.splitlines() if line.strip()}
    assert not starts & {"$", "import", *PROGRAMS}, "Code needs a fence that names its language"


CHECKS = {
    "sh": check_shell,
    "bash": check_shell,  # These are run too, in test_quickstart.py.
    "python": check_python,
    "yaml": check_yaml,
    "json": json.loads,
    "toml": tomllib.loads,
    "text": check_text,
}


def check(language, text):
    assert language in CHECKS, f"Nothing checks a block whose language is '{language}'"
    CHECKS[language](text)


@pytest.mark.parametrize("block", BLOCKS, ids=lambda block: block.place)
def test_a_block_is_valid(block):
    check(block.language, block.text)


@pytest.mark.parametrize("command", IN_PROSE)
def test_a_command_in_prose_is_valid_as_far_as_it_goes(command):
    try:
        check_shell(command)
    except Exception as error:
        if type(error).__name__ != "MissingParameter" and "requires an argument" not in str(error):
            raise


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    assert broken_links(page) == []


ASKING = "--model RUN --data DATA --out OUT"


@pytest.mark.parametrize(
    ("language", "text", "message"),
    [
        ("", "mmicl doctor", "Nothing checks a block"),
        ("text", "mmicl doctor", "Code needs a fence"),
        ("sh", "make docs", "Nothing checks the program"),
        ("sh", "mmicl doctor\nmmicl evaluate", "no command evaluate"),
        ("sh", "mmicl eval table --model RUN --out OUT", "data"),
        ("sh", f"mmicl eval table {ASKING} \\\n --shot 2  # two", "--shot"),
        ("sh", f"mmicl eval vqa2 {ASKING}", "vqav2"),
        ("sh", f"mmicl eval table {ASKING} --shots many", "shots"),
        ("sh", f"mmicl eval table {ASKING} model.max_pixel=9", "max_pixels"),
        ("sh", f"mmicl eval paper {ASKING} runs.vqav2.limt=5", "limit"),
        ("sh", "mmicl eval table --model qwen3vl --data DATA --out OUT", "not a model's preset"),
        ("sh", f"mmicl audit shuffle table {ASKING} splt=test", "split"),
        ("sh", "mmicl build t.csv --out OUT holdout.validation=2", "holdout.validation"),
        ("sh", "mmicl train --config lora model=smolvlm optimiser.lr=1", "optimizer"),
        ("sh", "mmicl run taech", "teach"),
        ("sh", "mmicl run teach phases.{small,native}.stepz=1", "steps"),
        ("sh", "mmicl run quickstart --data photos/ stage2.step=4", "steps"),
        ("sh", "mmicl classify new/ --model RUN --examples X --out o.csv shotz=1", "shots"),
        ("sh", "deepspeed train.py --config xxl-stage3", "xxl-stage2"),
        ("sh", "deepspeed --hosts h train.py --config xxl-stage2", "unrecognized.*--hosts"),
        ("sh", "sbatch scripts/slurm/train.sbatch --config xl-stage2 step=1", "steps"),
        ("sh", "sbatch scripts/train.sbatch --config xl-stage2", "No such file"),
        ("sh", "python scripts/benchmarks/gpu_check.py --out OUT --tiny", "unrecognized.*--tiny"),
        ("sh", "scripts/tests.sh", "does not exist"),
        ("sh", "pip install '.[server]'", "no extra server"),
        ("sh", "curl http://127.0.0.1:7860/classify", "not served"),
        ("python", "return 1", "outside function"),
        ("python", "from mmicl.layouts import Rows", "cannot import name 'Rows'"),
        ("python", "mmicl.evalute('table')", "evalute"),
        ("python", "mmicl.evaluate('table', model, data)", "missing.*out"),
        ("python", "mmicl.build(data, 'out', way=2)", "ways"),
        ("python", "mmicl.load('runs/a').score([prompt])", "missing"),
        ("python", "run = mmicl.train('tiny-stage2')\nprint(run.to_frame())", "to_frame"),
        ("yaml", "sources: {a: {path: a.csv, qouta: 5}}", "quota"),
        ("yaml", "runs: {pope: {limt: 5}}", "limit"),
        ("yaml", "extends: teach\nphases: [{steps: 1, way: 2}]", "ways"),
        ("yaml", "colour: red", "Nothing checks this kind"),
    ],
)
def test_a_planted_mistake_is_caught(language, text, message, capsys):
    with pytest.raises((Exception, SystemExit)) as caught:
        check(language, text)
    if caught.type is SystemExit:  # argparse prints its message.
        caught.value.add_note(capsys.readouterr().err)
    caught.match(message)


def test_planted_blocks_and_links_are_found():
    text = "# A `b`: c\n\n[1](#a-b-c) [2](#a) [3](b.md) [4](a.md#a-b-c) ![5](a.png)\n\n    ls\n"
    page = save_text(Path("a.md"), f"{text}\n- Then:\n  ~~~sh\n  # d\n  ~~~\n\n[6](#d)")
    assert broken_links(page) == ["#a", "b.md", "a.png", "#d"]
    assert [(b.language, b.text) for b in blocks(page)] == [("text", "ls\n"), ("sh", "# d\n")]
