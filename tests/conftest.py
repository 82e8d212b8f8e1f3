"""Tiny random models, and small files written for the tests."""

import gc
import json
import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import transformers
from matplotlib.figure import Figure
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from data_loader import reply_example
from pretrain import PretrainSettings, train
from support.lm.devices import CPU
from support.lm.models import load_model
from support.lm.templates import Template
from support.reward.tools import load_tools
from support.rows.reading import read_data_file
from support.run.log import RunLog
from support.run.processes import Processes
from support.settings import DataSettings, ToolSettings
from utils import Sampling, load_tokenizer

FACTS = [
    ("What is a stack?", "Last in, first out."),
    ("What is a queue?", "The oldest item leaves first."),
    ("Name a sorting method.", "Merge sort."),
    ("Why write tests?", "They catch bugs early."),
    ("Define a mutex.", "A lock for one thread at a time."),
    ("What does a compiler do?", "It translates source code."),
    ("Is a tuple mutable?", "No."),
    ("When is a cache useful?", "When the same value is read often."),
]

MARKUP = "<img src=x onerror=\"document.title='run'\"></div><script>document.title='run'</script>"

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
GROUPED = {**SMALL, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 1024},  # dropout is 0.1
    "llama": GROUPED,
    "qwen2": {**GROUPED, "tie_word_embeddings": True},
    "qwen3": {**GROUPED, "head_dim": 8},
    # No shortcut is exact for these.
    "gemma2": {**GROUPED, "head_dim": 8, "final_logit_softcapping": 0.5, "sliding_window": 4},
    "mistral": {**GROUPED, "sliding_window": 4},
    "granite": {**GROUPED, "logits_scaling": 4.0},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 2, "rescale_every": 0},
    "gpt_neox": SMALL,
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {
        **GROUPED,
        **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
        "layer_types": ["linear_attention", "full_attention"],
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_rows(*rows, needs_reply=True, **options):
    path = write_jsonl(Path("d.jsonl"), rows)
    return read_data_file(path, DataSettings(**options), needs_reply)


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_weights(first, second, tolerance=1e-6):
    ours, theirs = (load_file(Path(folder, "model.safetensors")) for folder in (first, second))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_same_metrics(first, second, tolerance=1e-6):
    ours, theirs = (read_jsonl(Path(folder, "metrics.jsonl")) for folder in (first, second))
    for line, other in zip(ours, theirs, strict=True):
        del line["seconds"], other["seconds"]
        assert line == pytest.approx(other, abs=tolerance, rel=tolerance)


def prompt_and_reply(example):
    start = example.tokens - example.learned_tokens
    return list(example.input_ids[:start]), list(example.input_ids[start:])


def shortened(example, tokens):
    prompt, reply = prompt_and_reply(example)
    return reply_example(prompt, reply[:tokens])


def flat_gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@contextmanager
def signal_during(step, number=signal.SIGTERM):
    """This process gets the signal in the middle of that step."""
    write = RunLog.write

    def interrupted(log, current, *rest):
        if current == step:
            signal.raise_signal(number)
        write(log, current, *rest)

    with patch.object(RunLog, "write", interrupted):
        yield


ADDING = '''
def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b
'''


def tools_of(source=ADDING, **settings):
    Path("tools.py").write_text(source, encoding="utf-8")
    return load_tools(ToolSettings(tools=Path("tools.py"), **settings))


def adding(*numbers):
    """A worked transcript that adds them up, with a call for each but the first."""
    chat, (total, *rest) = [user("+".join(map(str, numbers)))], numbers
    for number in rest:
        call = {"name": "add", "arguments": {"a": total, "b": number}}
        chat.append(assistant("", tool_calls=[{"type": "function", "function": call}]))
        chat.append({"role": "tool", "name": "add", "content": str(total := total + number)})
    return [*chat, assistant(str(total))]


@contextmanager
def writing_just(ids):
    """Whatever the model, a lone episode gets these tokens. The others are read, and not drawn."""
    script = iter(ids)
    with patch("utils.choose_tokens", lambda *_: torch.tensor([max(next(script), 0)])):
        yield


def pretrain(data, output_dir="out", **options):
    """A few steps of a very small GPT."""
    small = {"n_layer": 1, "n_head": 2, "n_embd": 16} if "model" not in options else {}
    usual = small | {"block_size": 16, "batch_size": 4, "max_steps": 3, "eval_windows": 8}
    paths = {"data": data or (), "output_dir": Path(output_dir)}
    with patch("pretrain.show_sample"):  # 200 tokens would take longer than the run
        return train(PretrainSettings(**paths, **usual | options))


def load(folder, template="instruction"):
    template = Template(template, load_tokenizer(folder))
    return load_model(folder, template, CPU, quiet=True), template


def load_plainly(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).eval()


def small_tokenizer(vocab_size=400):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=["<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [f"### Instruction:\n{q}\n\n### Response:\n{a}" for q, a in FACTS]
    tokenizer.train_from_iterator(texts, trainer)
    end = "<|endoftext|>"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, pad_token=end
    )


def save_tiny(folder, kind="gpt2", tokenizer=None, **changes):
    tokenizer = tokenizer or small_tokenizer()
    end = tokenizer.eos_token_id
    ids = {"bos_token_id": end, "eos_token_id": end, "pad_token_id": None}
    options = {"vocab_size": len(tokenizer), **ids, **ARCHITECTURES[kind], **changes}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trim_extras(monkeypatch):
    """Plots, SFT's samples and flushing to the disk take far longer than a tiny run's training."""
    run, report = "support.run.folder", "support.evaluation.report"
    plots = (f"{report}.plot_{name}" for name in ("run", "comparison", "hand_over"))
    for name in (f"{run}.plot_run", *plots):
        monkeypatch.setattr(name, lambda *_: Figure(figsize=(0.1, 0.1)))
    monkeypatch.setattr("sft_train.Sampling", lambda **_: Sampling(max_new_tokens=2))
    monkeypatch.setattr("os.fsync", lambda _: None)


def pytest_runtest_setup():
    """Loading a model collects garbage, which is slow if it goes through all that was imported."""
    gc.collect()
    gc.freeze()


def pytest_collection_finish():
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are taken
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(scope="session")
def _short_text(tmp_path_factory):
    rows = [{"text": f"It rained for {n} days."} for n in range(12)]
    return write_jsonl(tmp_path_factory.mktemp("general") / "text.jsonl", rows)


@pytest.fixture(autouse=True)
def _trimmed(request, monkeypatch, _short_text):
    if not request.node.get_closest_marker("untrimmed"):
        trim_extras(monkeypatch)
        monkeypatch.setattr("support.evaluation.lineup.GENERAL_TEXT", _short_text)


@pytest.fixture(autouse=True)
def _own_folder_and_cpu(tmp_path, monkeypatch):
    """Each test runs in an empty folder, in fp32 on the CPU, whatever the machine has."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("support.lm.devices.has_bf16", lambda device: False)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)


@pytest.fixture
def page():
    """A browser's tab, with no network."""
    playwright = pytest.importorskip("playwright.sync_api")
    browser_path = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not browser_path and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=browser_path).new_page(offline=True)


@pytest.fixture
def gradients(monkeypatch):
    """Receives the gradient of each optimizer step, as one vector, before it is clipped."""
    found, clip = [], Processes.clip_gradients

    def note_and_clip(processes, limit):
        found.append(flat_gradient(processes.model))
        return clip(processes, limit)

    monkeypatch.setattr(Processes, "clip_gradients", note_and_clip)
    return found


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def lively(tmp_path_factory):
    """Large weights, so that its output depends strongly on every earlier token."""
    return save_tiny(tmp_path_factory.mktemp("lively"), initializer_range=0.3)


@pytest.fixture(scope="session")
def gpt2_tokenizer():
    return load_tokenizer()


@pytest.fixture(scope="session")
def instruction(gpt2_tokenizer):
    return Template("instruction", gpt2_tokenizer)


@pytest.fixture
def facts(tmp_path):
    rows = [{"instruction": question, "response": answer} for question, answer in FACTS]
    return write_jsonl(tmp_path / "facts.jsonl", rows)


@pytest.fixture
def story(tmp_path):
    path = tmp_path / "story.txt"
    lines = [f"{n}. {question} {answer}\n" for n in range(9) for question, answer in FACTS]
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.fixture
def pairs(tmp_path):
    rows = [
        {
            "instruction": f"Question {n}?",
            "chosen": "Yes, gladly.",
            "rejected": "No" + "!" * (n % 20),
        }
        for n in range(60)
    ]
    return write_jsonl(tmp_path / "pairs.jsonl", rows)
