"""What other models need that GPT-2 does not: their templates, BOS, and care with 16 bits."""

import gc
import json
import mmap
import platform
import re
import weakref
from pathlib import Path

import pytest
import torch
from conftest import load, load_plainly, save_tiny, small_tokenizer, write_jsonl
from published_templates import published

from data_loader import build_examples, make_batch, make_example, tokenize
from sft_train import train_sft
from support.errors import UserError
from support.fast.allocator import keep_freed_memory
from support.lm.devices import Machine
from support.lm.models import load_model
from support.lm.template_check import check_against_model
from support.lm.templates import Template
from support.lm.tokenizer import Tokenizer
from support.rows.records import Record, Turn, ask
from utils import Sampling, compute_token_log_probs, generate_tokens

EARLIER = (Turn("user", "Hi"), Turn("assistant", "Hello."))
THINKS = "<think>\nHm.\n</think>\n\nYes."


def both_ways(name, earlier, reply):
    tokenizer, record = published(name), Record((*earlier, *ask("Why?")), reply, line=7)
    template = Template("model", Tokenizer(tokenizer))
    check_against_model(template, [record], "d.jsonl")
    chat = [{"role": t.role, "content": t.text} for t in (*record.prompt, Turn("assistant", reply))]
    return tokenize(record, template)[0], tokenizer.apply_chat_template(chat, return_dict=False)


@pytest.mark.parametrize("earlier", [(), EARLIER], ids=["one turn", "two turns"])
@pytest.mark.parametrize(
    ("name", "reply"),
    [
        *((name, "Yes.") for name in ("qwen3", "phi3", "olmo3_instruct", "llama3", "gemma3")),
        ("qwen3", THINKS),
    ],
)
def test_the_ids_are_those_of_the_models_own_template(name, reply, earlier):
    ours, theirs = both_ways(name, earlier, reply)
    assert ours == theirs


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "gemma4_v2", "olmo3_think", "qwen3"])
@pytest.mark.parametrize("reply", ["Yes.", "<think>Hm.</think>Yes."])
def test_or_else_the_row_is_refused_with_the_difference(name, reply):
    try:
        ours, theirs = both_ways(name, EARLIER, reply)
    except UserError as error:
        assert re.match(r'd.jsonl, line 7: .* writes ".*" where training would read', str(error))
    else:
        assert ours == theirs


def test_training_makes_that_check_and_its_advice_works():
    model = save_tiny("model", tokenizer=published("qwen3_5_nothink"))
    rows = [{"instruction": "Why?", "response": reply} for reply in ("So.", "<think>a</think>b")]
    flags = {"data": write_jsonl(Path("d.jsonl"), rows), "model": model, "val_fraction": 0}
    with pytest.raises(UserError, match=r"line 2: .*--template chatml"):
        train_sft(**flags)
    assert train_sft(**flags, template="chatml", max_steps=1)


@pytest.fixture
def with_bos():
    tokenizer = small_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_bos_token = True
    return Template("instruction", Tokenizer(tokenizer))


@pytest.mark.parametrize("max_length", [3, 8, 500])
def test_every_window_starts_with_bos_and_learns_each_token_once(with_bos, max_length):
    [bos], record = with_bos.tokenizer.start_ids, Record("", "Some words here. " * 4, kind="text")
    ids = tokenize(record, with_bos)[0]
    examples = build_examples([record], with_bos, max_length)
    assert all(e.input_ids[0] == bos and len(e.input_ids) <= max_length for e in examples)
    steps = [
        (example.input_ids[place - 1], label)
        for example in examples
        for place, label in enumerate(example.labels)
        if label != -100
    ]
    assert steps == list(zip(ids, ids[1:], strict=False))  # noqa: RUF007


def test_a_cut_prompt_keeps_its_bos(with_bos):
    [bos], whole = with_bos.tokenizer.start_ids, with_bos.encode_prompt(ask("Why? " * 40))
    assert Sampling(max_new_tokens=4).fit_prompt(whole, 16, bos) == [bos, *whole[-11:]]


def test_unpacked_logits_far_from_zero_stay_precise_in_bf16():
    model = load(save_tiny("neox", "gpt_neox"))[0]
    model.get_output_embeddings().weight.data -= 3
    model.base_model.final_layer_norm.bias.data += 1
    batch = make_batch([make_example([5, 6, 7, 8, 9], [5, 6, 7, 8, 9])])
    exact = compute_token_log_probs(model, **batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert (compute_token_log_probs(model, **batch) - exact).abs().max() < 0.02


@pytest.mark.parametrize(("kind", "rows"), [("gpt2", 1), ("gpt2", 2), ("gemma2", 1)])
def test_nan_logits_are_an_error_and_not_token_0(kind, rows):
    model = load(save_tiny("model", kind))[0]
    model.get_output_embeddings().weight.data[7] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        generate_tokens(model, [[5]] * rows, [], Sampling())


def test_gemma_3_is_refused_in_fp16(tiny, monkeypatch):
    config = load_plainly(tiny).config
    config.model_type = "gemma3_text"
    monkeypatch.setattr("support.lm.models.load_config", lambda _: config)
    with pytest.raises(UserError, match="--precision fp32"):
        load_model(tiny, None, Machine(torch.device("cpu"), bf16=False, fp16=True))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_model_that_is_already_quantized_gets_advice(facts, rank):
    if rank:
        pytest.importorskip("peft")
    path = Path(save_tiny("gptq"), "config.json")
    quantized = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | quantized))
    with pytest.raises(UserError, match="already quantized"):
        train_sft(facts, model="gptq", lora_rank=rank)


@pytest.mark.parametrize("kind", ["lfm2", "qwen3_5_text", "mamba"])
def test_a_recurrent_model_reads_each_token_once(kind):
    model, read = load(save_tiny("model", kind))[0], []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: read.append(ids[0].numel())
    )
    generate_tokens(model, [[5, 6, 7]], [], Sampling(max_new_tokens=4))
    assert read == [3, 1, 1, 1]


def test_weights_from_an_unaligned_file_are_aligned():
    path = Path(save_tiny("model"), "model.safetensors")
    content, before = path.read_bytes(), load_plainly("model").lm_head.weight.clone()
    size = int.from_bytes(content[:8], "little")
    path.unlink()
    header = (size + 3).to_bytes(8, "little") + content[8 : 8 + size] + b"   "
    path.write_bytes(header + content[8 + size :])
    model = load("model")[0]
    assert not any(weight.data_ptr() % 16 for weight in model.parameters())
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model.lm_head.weight, before)


def test_a_model_that_was_dropped_is_gone_once_the_next_is_loaded(tiny):
    gc.disable()  # or a collection might come by chance
    try:
        weight = weakref.ref(load(tiny)[0].get_output_embeddings().weight)
        load(tiny)
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is told to keep memory")
@pytest.mark.parametrize("job", ["loading", "sampling"])
def test_a_new_job_hands_back_what_an_earlier_one_freed(tiny, job, monkeypatch):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    model = load(tiny)[0]
    keep_freed_memory()
    monkeypatch.setattr("support.fast.allocator._LEFT_ALONE", 100e6)
    blocks = [torch.ones(5_000_000) for _ in range(10)]  # 200 MB
    before = resident()
    del blocks
    if job == "loading":
        load(tiny)
    else:
        monkeypatch.setattr("support.fast.allocator._released_at", -float("inf"))
        generate_tokens(model, [[1, 2]], [], Sampling(max_new_tokens=1))
    assert resident() < before - 150e6
