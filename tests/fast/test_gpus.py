"""What the fast path asks of a Mac's GPU and of a T4, as far as a CPU can tell."""

from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from conftest import load, load_plainly, save_tiny
from test_identities import EXAMPLES, assert_same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from data_loader import make_batch
from support.fast.packing import is_packed
from support.lm.devices import Machine
from support.lm.models import load_model
from utils import Sampling, compute_token_log_probs, generate_tokens

MPS = Machine(torch.device("mps"), bf16=False)
PROMPTS = [[5, 6, 7], [9, 8, 7, 6, 5, 4]] * 4
SAMPLING = Sampling(temperature=0.5, max_new_tokens=6)


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_grouped_heads_reach_cuda_as_its_memory_efficient_kernel_takes_them(
    tmp_path, monkeypatch, kind
):
    folder = save_tiny(tmp_path, kind, initializer_range=0.2, num_attention_heads=8)
    model, peer = load(folder)[0], load_plainly(folder)
    attend, heads = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(query, key, *rest, **options):
        heads.add((query.shape[1], key.shape[1]))
        return attend(query, key, *rest, **options)

    monkeypatch.setattr("support.fast.attention._REPEAT_KEYS_ON", ("cpu",))
    monkeypatch.setattr("support.fast.attention._PLAIN_PRODUCTS_ON", ())
    assert_same(model, peer, make_batch(EXAMPLES))
    expected = generate_tokens(peer, PROMPTS, [], SAMPLING, seed=0)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", watched)
    assert generate_tokens(model, PROMPTS, [], SAMPLING, seed=0) == expected
    assert heads == {(8, 8), (2, 2)}  # for the prompts, and for each new token


def test_a_model_for_mps_takes_the_fast_path(tiny, monkeypatch):
    template = load(tiny)[1]
    monkeypatch.setattr("transformers.PreTrainedModel.to", lambda model, device: model)
    assert is_packed(load_model(tiny, template, MPS, quiet=True))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.dtypes = set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.names.add(func.name().removeprefix("aten::"))
        self.dtypes |= {each.dtype for each in tree_leaves(result) if torch.is_tensor(each)}
        return result


def operators_on_mps():
    """By PyTorch's own table of which operator has a kernel for which device."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    table = {entry["func"].partition("(")[0]: entry for entry in entries}
    for name, entry in table.items():
        kernels = table[entry.get("structured_delegate", name)].get("dispatch", ["Composite"])
        keys = [key for each in (*kernels, *entry.get("dispatch", ())) for key in each.split(", ")]
        if any(key == "MPS" or key.startswith("Composite") for key in keys):
            yield name


def test_mps_has_every_operator_and_type_that_the_fast_path_uses(tmp_path, monkeypatch):
    monkeypatch.setattr("support.fast.matmul.onednn_is_faster", lambda: False)
    monkeypatch.setattr("support.fast.matmul.has_onednn", lambda: False)
    models = [load(save_tiny(tmp_path / kind, kind))[0] for kind in ("gpt2", "qwen3")]
    math = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)  # as MPS trains
    with math, Operators() as used:
        for model, keep_logits in zip(models, (0, 10**9), strict=True):
            monkeypatch.setattr("support.fast.output_layer.KEEP_LOGITS", keep_logits)
            compute_token_log_probs(model, **make_batch(EXAMPLES)).sum().backward()
            generate_tokens(model, PROMPTS, [], SAMPLING, seed=0)
    assert {"index_select", "logsumexp", "searchsorted.Tensor"} <= used.names
    assert not used.names - set(operators_on_mps())
    assert torch.float64 not in used.dtypes


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("keep_logits", [0, 10**9], ids=["sliced", "whole"])
def test_mps_gives_the_cpus_results(tmp_path, monkeypatch, kind, keep_logits):
    monkeypatch.setattr("support.fast.output_layer.KEEP_LOGITS", keep_logits)
    monkeypatch.setattr("support.fast.output_layer.SLICE", 128)
    # Heads 64 wide, like a real model's, have kernels of their own.
    folder = save_tiny(tmp_path, kind, initializer_range=0.05, hidden_size=256)
    on_cpu, template = load(folder)
    results = []
    for model in (on_cpu, load_model(folder, template, MPS, quiet=True)):
        log_probs = compute_token_log_probs(model, **make_batch(EXAMPLES))
        gradients = torch.autograd.grad(log_probs.sum(), list(model.parameters()))
        replies = torch.tensor(generate_tokens(model, PROMPTS, [], SAMPLING, seed=0))
        results.append([each.cpu() for each in (log_probs, *gradients, replies)])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
