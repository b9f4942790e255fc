"""Holding Python code against the real modules and signatures. Only its imports are run."""

import ast
import inspect
from dataclasses import dataclass
from importlib.util import find_spec
from typing import get_args

import mmicl
from manual.settings_checks import (
    check_build,
    check_evaluation,
    check_model,
    check_recipe,
    check_training,
)
from mmicl.api.arguments import words

NOT_INSTALLED = {"trl"}
SETTINGS_CHECKS = {
    "build": ("source", check_build),
    "train": ("config", check_training),
    "evaluate": ("benchmark", check_evaluation),
    "audit": ("benchmark", check_evaluation),
    "run": ("recipe", check_recipe),
}


@dataclass
class Instance:
    """What one of our functions says that it returns."""

    of: type


def check_python(code):
    compile(code, "block", "exec")
    Reader().visit(ast.parse(code))


class Reader(ast.NodeVisitor):
    """Visiting an expression gives the real object or an `Instance`, or None if it is unknown."""

    def __init__(self):
        self.names = {"mmicl": mmicl}

    def visit_Import(self, node):
        package = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        if package not in NOT_INSTALLED or find_spec(package):
            exec(ast.unparse(node), self.names)

    def visit_ImportFrom(self, node):
        self.visit_Import(node)

    def visit_Assign(self, node):
        self.names[ast.unparse(node.targets[0])] = self.visit(node.value)

    def visit_Name(self, node):
        return self.names.get(node.id)

    def visit_Attribute(self, node):
        owner = self.visit(node.value)
        if not isinstance(owner, Instance):
            return None if owner is None else getattr(owner, node.attr)
        if node.attr in getattr(owner.of, "__dataclass_fields__", ()):
            return None
        member = getattr(owner.of, node.attr)
        return member.__get__(owner) if inspect.isfunction(member) else None

    def visit_Call(self, node):
        function = self.visit(node.func)
        positional = [self.argument(each) for each in node.args]
        keywords = {each.arg: self.argument(each.value) for each in node.keywords}
        if not _is_ours(function):
            return None
        signature = inspect.signature(function)
        _check_settings(function, signature.bind(*positional, **keywords).arguments)
        returned, *_ = get_args(signature.return_annotation) or [signature.return_annotation]
        return Instance(returned) if _is_ours(returned) else None

    def argument(self, node):
        self.visit(node)
        try:
            return ast.literal_eval(node)
        except ValueError:
            return "PLACEHOLDER"


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mmicl")


def _check_settings(function, given):
    if isinstance(model := given.get("model"), str):
        check_model(model, {})
    if function is mmicl.load:
        check_model(given["path"], given.get("settings", {}))
    elif "settings" in given or function.__name__ in SETTINGS_CHECKS:
        assert function.__name__ in SETTINGS_CHECKS, f"Nothing checks the settings of {function}"
        parameter, check = SETTINGS_CHECKS[function.__name__]
        check(given[parameter], [*given.get("overrides", ()), *words(given.get("settings", {}))])
