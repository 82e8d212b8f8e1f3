"""Step 0, the model: a GPT, written out.

Run by itself, it loads GPT-2's weights, lists its parts, and predicts a next token. Writes nothing.

The one idea: each token is a vector, and each block adds to it twice. Attention adds what the token
gathers from the tokens before it, and the MLP adds what it works out from that. At the end the
vector is compared with every token's embedding, which scores the token that comes next.

The layers have GPT-2's own names and shapes, so its weights load as they are.
"""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.cli import run_script
from support.console import say, show_table
from support.lm.tokenizer import Tokenizer
from support.pretraining import gpt_files
from support.rows.fields import as_text
from support.settings import GPT2
from utils import load_tokenizer


@dataclass
class GPTConfig:
    vocab_size: int = 50257
    block_size: int = 1024  # the most tokens that it can read
    n_layer: int = 12
    n_head: int = 12
    n_embd: int = 768  # the width: how many numbers stand for a token

    def save_pretrained(self, folder: Path) -> None:
        gpt_files.write_config(folder, **asdict(self))


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each position's weighted mean of the values up to it. All: [batch, heads, time, width]."""
    time, width = query.shape[-2:]
    scores = query @ key.mT / math.sqrt(width)  # [batch, heads, time, time]
    future = torch.ones(time, time, dtype=torch.bool, device=query.device).triu(diagonal=1)
    weights = scores.masked_fill(future, -math.inf).softmax(dim=-1)
    return weights @ value


def fused_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The same numbers from one kernel, which never holds the whole table of scores."""
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class Linear(nn.Module):
    """x @ weight + bias. GPT-2 stores the weight this way round; nn.Linear has its transpose."""

    def __init__(self, inputs: int, outputs: int, std: float = 0.02) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) * std)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


def output_std(config: GPTConfig) -> float:
    """2 * n_layer outputs are added to one vector. Started smaller, their sum keeps its size."""
    return 0.02 / math.sqrt(2 * config.n_layer)


class SelfAttention(nn.Module):
    def __init__(self, config: GPTConfig, fused: bool) -> None:
        super().__init__()
        self.n_head, self.attend = config.n_head, fused_attention if fused else attention
        self.c_attn = Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = Linear(config.n_embd, config.n_embd, output_std(config))

    def forward(self, x: Tensor) -> Tensor:
        batch, time, width = x.shape
        parts = self.c_attn(x).view(batch, time, 3, self.n_head, width // self.n_head)
        query, key, value = (part.transpose(1, 2) for part in parts.unbind(dim=2))
        mixed = self.attend(query, key, value)  # [batch, heads, time, width / heads]
        return self.c_proj(mixed.transpose(1, 2).reshape(batch, time, width))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.c_fc = Linear(config.n_embd, 4 * config.n_embd)
        self.c_proj = Linear(4 * config.n_embd, config.n_embd, output_std(config))

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    def __init__(self, config: GPTConfig, fused: bool) -> None:
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(config.n_embd), SelfAttention(config, fused)
        self.ln_2, self.mlp = nn.LayerNorm(config.n_embd), MLP(config)

    def forward(self, x: Tensor) -> Tensor:
        # Pre-norm: each part reads a normalised copy, and x itself is only ever added to.
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, config: GPTConfig, fused: bool = True) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)  # a vector for each token
        self.wpe = nn.Embedding(config.block_size, config.n_embd)  # and one for each position
        self.h = nn.ModuleList(Block(config, fused) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)
        nn.init.normal_(self.wte.weight, std=0.02)
        nn.init.normal_(self.wpe.weight, std=0.01)

    def forward(self, input_ids: Tensor) -> Tensor:
        """From ids [batch, time] to logits for each next token: [batch, time, vocab]."""
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.wte(input_ids) + self.wpe(positions)  # [batch, time, width]
        for block in self.h:
            x = block(x)
        # GPT-2's logits lie near -100, where bf16 counts in steps of 0.5. So these stay fp32.
        with torch.autocast(x.device.type, enabled=False):
            return self.ln_f(x) @ self.wte.weight.T  # tied: one table reads tokens and scores them

    @torch.no_grad()
    def generate(self, ids: list[int], new_tokens: int, temperature: float = 0.8) -> list[int]:
        """Draw a token, append it, and ask again. Only the last block_size tokens are read."""
        for _ in range(new_tokens):
            context = torch.tensor([ids[-self.config.block_size :]], device=self.wte.weight.device)
            probabilities = (self(context)[0, -1] / temperature).softmax(dim=-1)
            ids = [*ids, int(torch.multinomial(probabilities, 1))]
        return ids

    @classmethod
    def from_pretrained(cls, name: str | Path = GPT2, fused: bool = True) -> "GPT":
        """Any model of GPT-2's architecture: a Hugging Face name or a folder."""
        sizes, weights = gpt_files.read_sizes(name), gpt_files.read_weights(name)
        with torch.device("meta"):  # shapes only, as every weight is about to be replaced
            model = cls(GPTConfig(**sizes), fused)
        model.load_state_dict(weights, assign=True)
        return model

    def save_pretrained(self, folder: str | Path, tokenizer: Tokenizer | None = None) -> None:
        """A folder that transformers, and so every later step, loads as a GPT-2."""
        self.config.save_pretrained(Path(folder))
        gpt_files.write_weights(Path(folder), self.state_dict(), tokenizer)


@dataclass(frozen=True, kw_only=True)
class TourSettings:
    model: str = GPT2
    """A model of GPT-2's architecture: a Hugging Face name or a folder."""
    prompt: str = "To be, or not to"
    """The text whose next token to predict."""


@torch.no_grad()
def main(settings: TourSettings) -> None:
    tokenizer, model = load_tokenizer(settings.model), GPT.from_pretrained(settings.model)
    parts = {"wte": model.wte, "wpe": model.wpe, "one block": model.h[0], "everything": model}
    sizes = {name: sum(w.numel() for w in part.parameters()) for name, part in parts.items()}
    show_table(["part", "parameters"], [(name, f"{size:,}") for name, size in sizes.items()])

    ids = tokenizer.encode(as_text(settings.prompt, "prompt")) or [tokenizer.eot_token]
    likeliest = model(torch.tensor([ids[-model.config.block_size :]]))[0, -1].softmax(-1).topk(5)
    say(f"After {settings.prompt!r}:")
    for probability, token in zip(*likeliest, strict=True):
        say(f"  {probability:6.1%}  {tokenizer.decode([int(token)])!r}")


if __name__ == "__main__":
    run_script(main, TourSettings, __doc__)
