"""A script's command line: its settings from flags and a file, and a mistake as one line."""

import argparse
import ast
import gc
import inspect
import io
import json
import os
import signal
import sys
import textwrap
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from difflib import get_close_matches
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, NoReturn, TypeVar, get_args, get_origin

import yaml

from support.commands import command, script
from support.console import say, visible
from support.errors import Stopped, UserError, first_line, is_out_of_memory
from support.settings import DataSettings, as_declared, flag

Settings = TypeVar("Settings")

MAX_CONFIG_BYTES = 100_000
# Two ways to say one thing. A flag for one also overrides the other in a config file.
_RIVALS = {"epochs": "max_steps", "val_fraction": "val_data", "val_data": "val_fraction"}
_NOTHING = ("", "~", "null", "None")  # as a config file may spell None
_METAVARS = {int: "N", float: "X", Path: "PATH", str: "TEXT", bool: "{True,False}"}

# The sections of --help, if a script has more than a few flags. The first to name a flag gets it.
_FEW = 12
_SECTIONS = {
    "for a first run": "data model models teacher prompt output output_dir reward epochs "
    "max_steps batch_size learning_rate",
    "this script's own": "",  # the flags that no section names
    "writing replies": "max_new_tokens temperature top_k top_p",
    "validation": "val_fraction val_data eval_every keep_best patience check_prompts",
    "reading your file": " ".join(each.name for each in fields(DataSettings)),
    "optimization": "grad_accum warmup_steps schedule weight_decay grad_clip",
    "long runs": "save_every keep_last resume log_every report_to",
    "memory and machine": "lora_rank gradient_checkpointing load_in_4bit device precision",
    "general": "seed overwrite",
}


def run_script(
    main: Callable[[Settings], object], settings: type[Settings], description: str | None
) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every console can show every character
    gc.freeze()  # what the imports made is no garbage, so collections need not search it
    try:
        main(_parse(settings, description))
    except UserError as error:
        _fail(str(error), error)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        problem = f"{where}{error.strerror or error}"
        remedy = "Check the path, its permissions and the free space."
        if sys.platform == "win32" and len(os.path.abspath(error.filename or "")) >= 248:  # noqa: PTH100
            remedy = "Windows limits a path to 260 characters. Use a shorter one, such as C:\\llm."
        _fail(f"{problem}. {remedy}", error)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _fail(f"out of memory. {_memory_advice(settings)}", error)
    except Stopped as stop:
        say("Interrupted." if stop.is_finished else f"\n{stop} {_how_to_continue(settings)}")
        sys.exit(128 + (stop.signal or signal.SIGTERM))
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        sys.exit(128 + signal.SIGINT)


def _fail(message: str, error: Exception) -> NoReturn:
    """A run that saved itself on the way out has said so in a note."""
    sys.exit(visible("\n".join([f"Error: {message}", *getattr(error, "__notes__", [])])))


def _how_to_continue(settings: type) -> str:
    flags = [word for word in sys.argv[1:] if word != "--resume"]
    flags += ["--resume"] * hasattr(settings, "resume")  # an experiment resumes by itself
    again = command(sys.argv[0], *flags)
    if "LOCAL_RANK" in os.environ:
        return f"To continue, give the same launcher:\n  {again.removeprefix('python ')}"
    return f"To continue:\n  {again}"


def _memory_advice(settings: type) -> str:
    names = {field.name for field in fields(settings)}
    if "lora_rank" in names:
        return (
            "Try, in this order: half the --batch-size with twice the --grad-accum, "
            "--gradient-checkpointing, a lower --max-length, --lora-rank 8, and then "
            "--load-in-4bit. On a Mac, --device cpu needs less."
        )
    sizes = ("batch_size", "block_size", "max_new_tokens")
    lower = [f"a lower {flag(name)}" for name in sizes if name in names]
    on_cpu = ["--device cpu"] * ("device" in names)
    return f"Try {', or '.join([*lower, 'a smaller model', *on_cpu])}."


def from_keywords(settings: type[Settings], arguments: dict[str, Any], **renamed: str) -> Settings:
    """Settings from a function's locals(), whose `options` may hold any flag, `config` included.

    None leaves a setting at its default. `renamed` gives the setting for an argument that has
    another name.
    """
    named = {name: value for name, value in arguments.items() if value is not None}
    given = dict(named.pop("options"))
    for name, value in named.items():
        if given.get(setting := renamed.get(name, name)) is not None:
            raise UserError(f"{name} and {setting} are the same setting. Pass one.")
        given[setting] = value
    config = given.pop("config", None)
    for name in given.keys() - _fields(settings).keys():
        raise _not_a_setting(name, list(_fields(settings)))
    return _over_config(settings, {n: v for n, v in given.items() if v is not None}, config)


def _fields(settings: type) -> dict[str, Field[Any]]:
    return {each.name: each for each in fields(settings)}


def _not_a_setting(word: str, known: list[str]) -> UserError:
    close = get_close_matches(word, known, n=1)
    remedy = f'Did you mean "{close[0]}"?' if close else "See --help for the names."
    return UserError(f'"{word}" is not a setting. {remedy}')


def _over_config(settings: type[Settings], given: dict[str, Any], config: Any) -> Settings:
    from_file = _read_config(Path(config).expanduser(), _fields(settings)) if config else {}
    for name in given:
        from_file.pop(_RIVALS.get(name, ""), None)
    return settings(**from_file | given)


# Flags


def _parse(settings: type[Settings], description: str | None) -> Settings:
    known = _fields(settings)
    flags = {f"--{name}": flag(name) for name in known}  # --val_data is --val-data
    words = [flags.get(a, a) + b + c for a, b, c in (w.partition("=") for w in sys.argv[1:])]
    notes = _docstrings(settings) if {"-h", "--help"} & set(words) else {}
    found, others = _parser(known, description or "", notes).parse_known_args(words)
    if others:
        raise _not_a_setting(others[0], list(flags.values()))
    config = vars(found).pop("config", None)
    given = {name: _value(known[name], values) for name, values in vars(found).items()}
    return _over_config(settings, given, config)


def _value(setting: Field[Any], words: list[Any]) -> Any:
    """Every flag collects its words. A setting with room for one takes the last."""
    name, kinds = setting.name, _kinds(setting.type)
    values = [None if word == "None" and NoneType in kinds else word for word in words]
    for number in {int, float} & set(kinds):
        with suppress(ValueError, TypeError):  # the check says what is wrong with it
            values = list(map(number, values))
    if _takes_several(kinds):
        return as_declared(name, values, setting.type)
    if Path in kinds and len(values) > 1:  # to keep the last could drop a file's rows unnoticed
        raise UserError(f"{flag(name)} takes one name. Give it once, with one file or folder.")
    return as_declared(name, values[-1], setting.type)


def _kinds(declared: Any) -> list[Any]:
    """All that a type is made of. For tuple[PositiveInt, ...] that includes tuple and int."""
    origin, parts = get_origin(declared), get_args(declared)
    if origin is Annotated:
        return _kinds(parts[0])
    return [origin or declared, *(kind for part in parts for kind in _kinds(part))]


def _takes_several(kinds: list[Any]) -> bool:
    return tuple in kinds or list in kinds


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message.removeprefix('argument ')}. See --help.")


def _parser(known: dict[str, Field[Any]], description: str, notes: dict[str, str]) -> _Parser:
    positional = "".join(f" [{name} ...]" for name, each in known.items() if not each.kw_only)
    parser = _Parser(
        prog=script(Path(sys.argv[0]).name),
        usage=f"%(prog)s [flags]{positional}",
        description="\n\n".join(textwrap.fill(part, 79) for part in description.split("\n\n")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        add_help=False,
        allow_abbrev=False,
    )
    named, left = " ".join(_SECTIONS.values()).split(), dict(known)
    for title, names in _SECTIONS.items():
        section = parser.add_argument_group(title) if len(known) > _FEW else parser
        for name in names.split() or [name for name in known if name not in named]:
            if name in left:
                _add_flag(section, left.pop(name), notes.get(name, ""))
    about_config = "A YAML, TOML or JSON file of these settings. Flags win over it."
    section.add_argument("--config", metavar="PATH", help=about_config)
    section.add_argument("-h", "--help", action="help", help="Show this page.")
    return parser


def _add_flag(section: Any, setting: Field[Any], note: str) -> None:
    name, kinds = setting.name, _kinds(setting.type)
    default = setting.default if setting.default_factory is MISSING else setting.default_factory()
    shown = default if isinstance(default, tuple | list) else [default]
    if setting.type is not bool and default not in (None, (), []):
        note += f" (default: {' '.join(map(str, shown))})"
    add = partial(section.add_argument, help=note.replace("%", "%%"))
    choices = ",".join(kind for kind in kinds if isinstance(kind, str))
    metavar = next((_METAVARS[kind] for kind in kinds if kind in _METAVARS), f"{{{choices}}}")
    if setting.type is bool:
        switch = partial(add, action="append_const", dest=name)
        switch(flag(name), const=True)
        # Only a switch that a config file has turned on needs this form.
        switch(flag(f"no_{name}"), const=False, help=argparse.SUPPRESS)
    elif setting.kw_only:
        add(flag(name), action="extend", nargs="*" if _takes_several(kinds) else 1, metavar=metavar)
    else:
        add(name, nargs="*", help=f"{note} Choose from {metavar}." if choices else note)


def _docstrings(settings: type) -> dict[str, str]:
    """The text under each setting, which Python keeps only in the source."""
    found = {}
    for each in reversed(settings.__mro__[:-1]):
        [declaration] = ast.parse(textwrap.dedent(inspect.getsource(each))).body
        for pair in pairwise(ast.iter_child_nodes(declaration)):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = text
    return found


# --config FILE


def _by_name(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Left alone, the parsers would keep the last of two values without a word."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if not isinstance(key, str):
            raise ValueError("a name is not one word")
        if (name := key.strip().lstrip("-").lower().replace("-", "_")) in found:
            raise ValueError(f'"{key}" stands twice')
        found[name] = value
    return found


class _Loader(yaml.BaseLoader):
    """Makes only strings, lists and mappings. The other loaders take 1e-4 for a word anyway."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _by_name(self.construct_pairs(node, deep))


_PARSERS: dict[str, Any] = {
    ".json": lambda text: json.loads(text, object_pairs_hook=_by_name),
    ".toml": lambda text: _by_name(tomllib.loads(text).items()),
    **dict.fromkeys((".yaml", ".yml"), lambda text: yaml.load(text, _Loader)),
}


def _read_config(path: Path, known: dict[str, Field[Any]]) -> dict[str, Any]:
    """The file's values, checked as the same flags would be."""
    if path.suffix.lower() not in _PARSERS:
        raise UserError(f"{path} is no settings file. Name it .yaml, .toml or .json.")
    if not path.is_file():
        raise UserError(f"{path} does not exist. Give --config the path of a settings file.")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over {MAX_CONFIG_BYTES:,} bytes. Pass a data file as --data.")
    try:
        content = _PARSERS[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{path}{where} does not parse ({problem}). Correct it.") from None
    if not isinstance(content, dict | None):
        raise UserError(f"{path} holds no settings. Give each a name and a value.")
    values = {}
    try:
        for name, value in (content or {}).items():
            if name not in known:
                raise _not_a_setting(name, list(known))
            values[name] = as_declared(name, None if value in _NOTHING else value, known[name].type)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return values
