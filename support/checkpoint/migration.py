"""The one place that knows what earlier formats stored. All other code reads the present one.

Nothing on disk is rewritten: a file is migrated each time that it is read. Version 1 had two
writers, the commits 239a786 and 9c140c4. The first recorded fewer settings, and no "weights".
Version 2 is that of c410ce9.
"""

import re
from copy import deepcopy
from pathlib import Path, PureWindowsPath
from typing import Any

from support.checkpoint.recipe import fingerprint
from support.settings import flag

Stored = dict[str, Any]

FORMAT_VERSION = 3  # of run.json, and of a save's state.json
SHIPPED = "shipped:"
UNFINISHED = "unfinished"  # a file among the saves of a run that is still under way

_FIRST_ROWS = f"{SHIPPED}support/data/training_data_239a786.jsonl"
# Version 1 named a shipped file by its place in one checkout. Their fingerprints begin so.
_SHIPPED_FILES = {
    "230f78cf657a4296": _FIRST_ROWS,
    "59396ef1b741c663": f"{SHIPPED}training_data.jsonl",
    "97b345e10f546f2a": f"{SHIPPED}preference_data.jsonl",
}
_TERM = r"(.+?)=([-+]?[\d.]+(?:e[-+]?\d+)?)(?: \+ |$)"  # of "exact-match=1 + ./a.py:brief=0.2"


def migrate(stored: Stored) -> Stored:
    """A run.json or a state.json of any version, as today's."""
    for step in (_from_1, _from_2)[stored["format_version"] - 1 :]:
        stored = step(stored)
    return stored


def saves_folder(output_dir: Path) -> Path:
    """Versions 1 and 2 had a folder for each recipe. Of those, the latest unfinished run's."""
    if any(output_dir.glob("saves/step-*/state.json")):
        return output_dir / "saves"
    states = output_dir.glob("saves-*/step-*/state.json")
    ranks = (((s.parents[1] / UNFINISHED).exists(), s.stat().st_mtime, s) for s in states)
    return latest[-1].parents[1] if (latest := max(ranks, default=None)) else output_dir / "saves"


def _from_2(stored: Stored) -> Stored:
    new: Stored = deepcopy(stored) | {"format_version": 3}
    recipe, settings = new["recipe"], new.get("settings", {})
    for values, name in ((recipe, "--reward"), (settings, "reward"), (new["defaults"], "reward")):
        if name in values:
            values[name] = _terms(values[name])
    # These three said to read a file as version 1 did. Every file is now read in one way.
    by_opening = recipe.pop("--split-by", None) == "opening"
    recipe.pop("--old-reading", None)
    if (templated := recipe.pop("--template-completions", None)) is not None:
        recipe["templated_completions"] = templated
    for name in ("--label-is", "--other-text"):  # today's reading may ask where it did not
        if recipe.get(name) is None:
            recipe.pop(name, None)
    # These had fixed defaults, which now follow the data.
    batch_size = 4 if recipe["method"] == "grpo" else 8
    for name, value in {"batch_size": batch_size, "warmup_steps": 10, "num_samples": 4}.items():
        if recipe.get(flag(name)) == value:
            new["defaults"].setdefault(name, value)
    new["defaults"]["patience"] = 0
    recipe["--tools"] = None

    if "scheduler" not in stored:
        pairs = "held_out_pairs.jsonl" if recipe["method"] == "dpo" else None
        openings = new["trained_on"] if by_opening else []
        return new | {"trained_openings": openings, "held_out_pairs": pairs, "titles": {}}
    # The best weights were those of another save.
    file = "lora.safetensors" if recipe.get("--lora-rank") else "model.safetensors"
    checked = sorted({0, new["pinned"]}) if new["pinned"] is not None else []
    best = {"best_step": new["pinned"], "best_file": f"../step-{new['pinned']}/{file}"}
    return new | best | {"checked": checked}


def _terms(reward: str | None) -> list[list[Any]]:
    terms = [[name, float(weight)] for name, weight in re.findall(_TERM, reward or "")]
    return terms if len(terms) > 1 or not reward else [[reward, 1.0]]


def with_remembered(state: Stored, remembered: Stored) -> Stored:
    """A save's state, with what it remembers under today's names and in today's form."""
    new: Stored = state | {"remembered": {}}
    for name, value in remembered.items():
        name, _, left_out = name.removesuffix(" rows left out").partition(", ")
        if left_out:
            new["recipe"] = new["recipe"] | {"rows_left_out": int(left_out)}
        for group in value if name == "groups" and "prompt" in value[0] else ():
            prompt, replies = group.pop("prompt"), group.pop("replies")
            group["examples"] = [(prompt + ids, [-100] * len(prompt) + ids) for ids in replies]
        new["remembered"][name] = value
    return new


def _from_1(stored: Stored) -> Stored:
    new: Stored = deepcopy(stored) | {"format_version": 2}
    recipe, is_save = new["recipe"], "scheduler" in stored
    method = recipe["method"]

    # A recipe holds every setting's resolved value, and "defaults" those that the run chose itself.
    recipe.pop("--val-fraction", None)
    if "--prompt-column" in recipe:
        recipe["--prompt-column"] = list(filter(None, [recipe["--prompt-column"]]))
    absent: Stored = {"ignore_keys": []} | ({} if method == "pretrain" else {"system": None})
    for name, value in absent.items():
        recipe.setdefault(flag(name), value)
    defaults = new["defaults"] = _defaults(stored)
    recipe |= {flag(name): value for name, value in defaults.items()}
    if recipe["model"] and PureWindowsPath(recipe["model"]).root:  # it reads / as well as \\
        recipe["model"] = PureWindowsPath(recipe["model"]).name
    if reward := recipe.get("--reward"):
        recipe["--reward"] = PureWindowsPath(reward).name

    shipped = _SHIPPED_FILES.get(recipe["data"][:16])
    # Pretraining's fingerprint is of the text that it made of the rows, which depends on the split.
    if shipped == _FIRST_ROWS or (method == "pretrain" and "weights" not in recipe):
        defaults["data"] = _FIRST_ROWS

    if is_save:
        recipe["rows_left_out"] = 0  # it cut those that were too long
        new["remembered"] = _remembered(new.get("remembered", {}))
        return new | {"remembers_beside": False, "unchecked": None}

    new["id"] = fingerprint(stored["recipe"])  # later runs name their parent by this
    new["reply_limit"] = None
    new.setdefault("is_base_model", method == "pretrain")
    new.setdefault("has_reference", method == "dpo")
    new["beside"] = []  # its pairs lie inside the folder
    settings = new["settings"]
    if str(settings.get("reward")).startswith("."):  # from a working directory that is not known
        settings["reward"] = recipe["--reward"]
    settings |= absent | settings | {n: v for n, v in defaults.items() if n != "data"}
    if "max_length" in defaults:  # the later steps are not to cut their rows there too
        settings["max_length"] = None
    paths = [settings["data"], *settings.pop("more_data", ())]
    is_ours = shipped and PureWindowsPath(paths[0]).name.startswith(("training_data", "preference"))
    settings["data"] = [shipped] if is_ours else paths
    return new


def _defaults(stored: Stored) -> Stored:
    """What the settings that were left unset then became."""
    recipe = stored["recipe"]
    method, lora = recipe["method"], 10 if recipe.get("--lora-rank") else 1
    usual: Stored = {"split_by": "opening"}
    if method == "pretrain":
        return usual  # it recorded resolved values
    usual |= {"template_completions": False, "system": None, "max_length": 256, "epochs": 1.0}
    usual["learning_rate"] = (1e-5 if method in ("dpo", "grpo") else 1e-4) * lora
    if method == "sft":
        usual["reward"] = None
    if method == "grpo":
        del usual["epochs"]
        usual |= {"reward": "one-sentence", "max_new_tokens": 48, "check_prompts": 0}
    if method == "dpo":
        usual |= {"max_new_tokens": 64, "check_prompts": 0, "num_pairs": 200}
        remembered = stored.get("remembered", {})
        source = stored.get("settings", {}).get("pairs_from") or recipe["--pairs-from"]
        source = source or ("temperature" if "sampled" in remembered else None)
        source = source or ("reward" if "by reward" in remembered else None)
        usual |= {"pairs_from": source, "reward": None, "sft_weight": 0.0}
        if source == "reward":
            usual |= {"reward": "no-repeats", "epochs": 2.0, "sft_weight": 0.5}
            usual["learning_rate"] = 4e-5 * lora
    return {name: value for name, value in usual.items() if recipe.get(flag(name)) in (None, value)}


def _remembered(remembered: Stored) -> Stored:
    """DPO's sampled pairs have one name. Its reference scores are computed again, since version 1
    may have cut a pair's prompt."""
    new = {"groups": remembered["groups"]} if "groups" in remembered else {}
    if sides := remembered.get("sampled") or remembered.get("by reward"):
        new["pairs"] = sides
    return new
