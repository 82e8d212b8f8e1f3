"""Turns a settings class into flags, and a user's mistake into one line and an exit code."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_origin

import tyro

from support.commands import command, script
from support.config_files import read_config
from support.console import say, visible
from support.errors import Stopped, UserError, is_out_of_memory
from support.reward_sums import as_sum, with_weight
from support.settings import flag

Settings = TypeVar("Settings")

# Two ways to say one thing. A flag for one also overrides the other in a config file.
_RIVALS = {"epochs": "max_steps", "val_fraction": "val_data", "val_data": "val_fraction"}


@dataclass(frozen=True, kw_only=True)
class Configurable:
    config: Path | None = None
    """A YAML, TOML or JSON file of these settings. Flags win over it."""


def run_script(
    main: Callable[[Settings], object], settings: type[Settings], description: str | None
) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # not every console can show every character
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


def _unchecked(settings: type) -> Any:
    """tyro would put a failed check in a box of its own, so the checks run after it has parsed."""
    return dataclass(frozen=True, kw_only=True)(
        type(settings.__name__, (Configurable, settings), {"__post_init__": lambda self: None})
    )


def from_keywords(settings: type[Settings], arguments: dict[str, Any], **renamed: str) -> Settings:
    """Settings from a function's locals(), whose `options` may hold any flag, `config` included.

    None leaves a setting at its default. `renamed` gives the setting for an argument that has
    another name.
    """
    named = {name: value for name, value in arguments.items() if value is not None}
    given, unchecked = dict(named.pop("options")), _unchecked(settings)
    known = [field.name for field in fields(unchecked)]
    for name, value in named.items():
        if given.get(setting := renamed.get(name, name)) is not None:
            raise UserError(f"{name} and {setting} are the same setting. Pass one.")
        given[setting] = value
    for name in given.keys() - set(known):
        close = "".join(f' Did you mean "{each}"?' for each in get_close_matches(name, known, n=1))
        raise UserError(f'"{name}" is not a setting.{close}')
    given = {name: value for name, value in given.items() if value is not None}
    path = given.pop("config", None)
    from_file = read_config(Path(path).expanduser(), unchecked) if path else {}
    for name in given:
        from_file.pop(_RIVALS.get(name, ""), None)
    return settings(**from_file | given)


def _parse(settings: type[Settings], description: str | None) -> Settings:
    unchecked = _unchecked(settings)
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path, nargs="?")
    finder.add_argument("--data", nargs="*", action="extend", default=[])
    found, others = finder.parse_known_args()
    path, words = found.config, sys.argv[1:]
    if sum(word.partition("=")[0] in ("--val-data", "--val_data") for word in words) > 1:
        raise UserError("--val-data takes one name. Put the files in a folder, and give that.")
    if sum(word.partition("=")[0] in ("--prompt-column", "--prompt_column") for word in words) > 1:
        raise UserError("Give --prompt-column once, with all of its names behind it.")
    if len(found.data) > 1:  # of "--data a --data b", tyro would keep the last without a word
        if not any(f.name == "data" and get_origin(f.type) is tuple for f in fields(unchecked)):
            raise UserError("This script reads one --data. Join the files, or run it for each.")
        words = [*others, *(["--config", str(path)] if path else []), "--data", *found.data]
    words = _with_one_reward(words)
    from_file = read_config(path, unchecked) if path else {}
    if isinstance(rewards := from_file.get("reward"), list):
        from_file["reward"] = _as_one(list(map(str, rewards)))
    for word in words:
        if word.startswith("--"):
            from_file.pop(_RIVALS.get(word[2:].partition("=")[0].replace("-", "_"), ""), None)
    # Only a switch that a file has turned on needs a --no- form.
    style = () if path else (tyro.conf.FlagCreatePairsOff,)
    flags = tyro.cli(
        unchecked,
        args=words,
        default=unchecked(**from_file),
        prog=script(Path(sys.argv[0]).name),
        description=description,
        config=style,
    )
    return settings(**{name: value for name, value in vars(flags).items() if name != "config"})


def _with_one_reward(words: list[str]) -> list[str]:
    """Of several --reward flags, tyro would keep the last."""
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--reward", nargs="*", action="extend", default=[])
    found, others = finder.parse_known_args(words)
    return [*others, "--reward", _as_one(found.reward)] if len(found.reward) > 1 else words


def _as_one(rewards: list[str]) -> str:
    return rewards[0] if len(rewards) == 1 else as_sum(map(with_weight, rewards))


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
