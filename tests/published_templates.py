"""Real models' chat templates, which TRL's package carries."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from conftest import small_tokenizer
from tokenizers import AddedToken


def published_template(name):
    if not (trl := find_spec("trl")):
        pytest.skip("the templates come with TRL")
    return Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text("utf-8")


def published(name):
    """A tiny tokenizer with that template and its control tokens."""
    tokenizer = small_tokenizer()
    tokenizer.chat_template = published_template(name)
    controls = {*re.findall(r"<\|\w+\|?>|<\w+\|>|<\w+_of_turn>", tokenizer.chat_template), "<bos>"}
    absorbs = name == "phi3"
    tokenizer.add_tokens(
        [AddedToken(each, special=True, rstrip=absorbs) for each in sorted(controls)], True
    )
    tokenizer.bos_token = "<bos>"
    return tokenizer
