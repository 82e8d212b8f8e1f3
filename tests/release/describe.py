"""Prints the public interface of the checkout that it is run in, as JSON.

Given the description of an earlier checkout on standard input, it looks up that one's names.
"""

import ast
import importlib
import inspect
import json
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin


def public_names(path):
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            for target in getattr(node, "targets", None) or [node.target]:
                yield from (each.id for each in ast.walk(target) if isinstance(each, ast.Name))
        elif isinstance(node, ast.ImportFrom):
            yield from (each.name for each in node.names if each.asname == each.name)


def own_names():
    patterns = ("*.py", "support/*.py", "exercises/*.py", "benchmarks/*.py")
    for path in (path for pattern in patterns for path in sorted(Path().glob(pattern))):
        module = ".".join(path.with_suffix("").parts)
        yield from (f"{module}:{name}" for name in public_names(path) if name[0] != "_")


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # not callable, or built in
        return []
    return [[each.name, each.kind.name, each.default is not each.empty] for each in found]


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in choices(part)]


def describe(value, classes):
    if not inspect.isclass(value):
        return {"calls": {"": parameters(value)}, "has": choices(value)}
    members = [name for name in dir(value) if name[0] != "_"]
    calls = {name: parameters(getattr(value, name, None)) for name in members}
    has = [f"is a {name}" for name, other in classes.items() if issubclass(value, other)]
    for field in fields(value) if is_dataclass(value) else ():
        has += [field.name, *(f"{field.name}={choice}" for choice in choices(field.type))]
        has += [f"a number as the default of {field.name}"] * isinstance(field.default, int | float)
    return {"calls": calls | {"": parameters(value)}, "has": has}


if __name__ == "__main__":
    values = {}
    for name in json.loads(sys.stdin.read() or "null") or own_names():
        module, attribute = name.split(":")
        if hasattr(module := importlib.import_module(module), attribute):
            values[name] = getattr(module, attribute)
    classes = {
        name: value
        for name, value in values.items()
        if inspect.isclass(value) and not issubclass(value, dict)  # TypedDict refuses issubclass
    }
    print(json.dumps({name: describe(value, classes) for name, value in values.items()}))
