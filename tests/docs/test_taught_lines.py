"""Every line that a chapter quotes is executed by the steps, on a narrow GPT-2.

It has the real one's architecture, tokenizer and vocabulary, which decide the path that code takes.
"""

import runpy
import sys
import textwrap
from pathlib import Path

import pytest
from conftest import ADDING, save_tiny
from test_docs import CHAPTERS, FENCE, read

from support.rows.reading import PROJECT, SHIPPED_DATA, SHIPPED_PAIRS

# These flags only shorten the runs, but for --beta, --num-iterations and --samples, which have
# lines of their own. GRPO has no default reward for our few rows. The mistakes get a tiny model.
GRPO = (
    "grpo_train.py --reward one-sentence --max-steps 1 --batch-size 1 --group-size 2 "
    "--max-new-tokens 4 --beta 0.1"
)
COMMANDS = [
    "pretrain.py --max-steps 2 --eval-windows 2",
    "data_loader.py",
    "sft_train.py --model narrow --data rows.jsonl --max-steps 40 --learning-rate 1e-2 "
    "--eval-every 40",  # enough for replies that stop, and whose rewards differ
    "dpo_train.py --max-steps 1 --max-new-tokens 16",
    "evaluate.py --max-rows 2 --max-new-tokens 4 --multiple-choice --reward valid-json --samples 2",
    "reward_train.py --data {pairs} --max-steps 1 --batch-size 2 --val-fraction 0",
    GRPO,
    f"{GRPO} --num-iterations 2",
    "rejection_train.py --reward rouge-l --max-steps 1 --batch-size 2 --group-size 4",
    "distill_train.py --teacher checkpoints/sft --data questions.jsonl --val-fraction 0 "
    "--learn-from probabilities --max-steps 1 --max-new-tokens 4",
    "break_it.py mask-by-pad-id --model {tiny} --max-steps 1 --max-rows 1",
    "grpo_train.py --model {tiny} --data rows.jsonl --reward one-sentence --tools tools.py "
    "--max-steps 1 --batch-size 2 --max-new-tokens 100 --check-prompts 0 --val-fraction 0",
]


def statements(code):
    """The numbers of the lines that have anything to execute."""
    yield from (line for _, _, line in code.co_lines())
    for inner in code.co_consts:
        yield from statements(inner) if hasattr(inner, "co_lines") else ()


def quoted_lines():
    for page in CHAPTERS:
        for file, language, code in FENCE.findall(read(page)):
            if language == "python":
                source, size = read(PROJECT / file), code.count("\n")
                lines, real = source.splitlines(True), set(statements(compile(source, "", "exec")))
                stretches = [
                    textwrap.dedent("".join(lines[i : i + size])) for i in range(len(lines))
                ]
                first = stretches.index(code) + 1
                yield from ((file, n) for n in range(first, first + size) if n in real)


@pytest.mark.slow
def test_the_steps_execute_every_quoted_line(tiny, gpt2_tokenizer, monkeypatch):
    save_tiny("narrow", tokenizer=gpt2_tokenizer.hf)
    Path("rows.jsonl").write_bytes(b"".join(SHIPPED_DATA.read_bytes().splitlines(True)[:30]))
    Path("questions.jsonl").write_text('{"instruction": "What is a heap?"}')
    Path("tools.py").write_text(ADDING)
    quoted, executed = set(quoted_lines()), set()
    watched = {str(PROJECT / file): file for file, _ in quoted}

    def note(frame, _event, _argument):
        if file := watched.get(frame.f_code.co_filename):
            executed.add((file, frame.f_lineno))
            return note

    earlier = sys.gettrace()
    sys.settrace(note)
    try:
        for command in COMMANDS:
            words = [word.format(tiny=tiny, pairs=SHIPPED_PAIRS) for word in command.split()]
            monkeypatch.setattr(sys, "argv", words)
            runpy.run_path(str(PROJECT / sys.argv[0]), run_name="__main__")
    finally:
        sys.settrace(earlier)
    assert quoted
    assert not sorted(quoted - executed)
