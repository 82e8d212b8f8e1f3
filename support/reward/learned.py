"""Rewards that are models: a reward model's folder, and the sentiment experiment's classifier."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import torch

from support.checkpoint.opening import open_checkpoint
from support.errors import UserError
from support.fast.output_layer import last_hidden_states
from support.lm.devices import Machine, choose_machine
from support.lm.hub import model_folder, quiet_transformers
from support.lm.models import Model, apply_head, describes_scalar_head, load_config, load_model
from support.reward.scorer import Traits
from support.rows.records import Prompt, ask
from support.settings import MachineSettings

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_TOKENS_PER_BATCH = 2048


class LearnedReward:
    """It reads text in its own template, so it can score a model that has another tokenizer."""

    traits = Traits(full_marks=math.inf)

    def __init__(self, folder: Path, settings: MachineSettings) -> None:
        if not describes_scalar_head(config := load_config(folder)):
            raise UserError(f"{folder} is no reward model. Give --reward a folder with one.")
        opened, self._machine = open_checkpoint(folder), choose_machine(settings)
        self._folder, self._template, self._context = folder, opened.template, opened.context
        self.run, self._pad = opened.run, config.get_text_config().pad_token_id

    @cached_property
    def _model(self) -> Model:
        """Loaded at its first use, when a launcher has given this process its device."""
        return load_model(self._folder, self._template, self._machine, True, scalar_head=True)

    def __call__(self, prompt: str, reply: str, answer: str) -> float:
        return self.scores(ask(prompt), [reply])[0]

    def _ending(self, reply: str, prompt: Prompt) -> list[int]:
        """Up to the token that the head was trained to read. Ours read the end token. transformers
        reads the last of a whole chat that is not padding, and that is often a line break."""
        ids = self._template.encode_reply(reply, prompt)
        if self.run:
            return ids
        ids = ids + ([] if isinstance(prompt, str) else self._template.closing_ids)
        while ids and ids[-1] == self._pad:
            ids.pop()
        return ids

    @torch.no_grad()
    def scores(self, prompt: Prompt, replies: Sequence[str]) -> list[float]:
        """Past the model's context, a sequence loses its start."""
        start = self._template.encode_prompt(prompt)
        kept = int(start[0] == self._template.bos)  # a BOS token stays
        sequences = [
            start[:kept] + (start[kept:] + self._ending(reply, prompt))[kept - self._context :]
            for reply in replies
        ]
        size, found = max(_TOKENS_PER_BATCH // max(map(len, sequences)), 1), []
        for first in range(0, len(sequences), size):
            with self._machine.autocast():
                hidden = last_hidden_states(self._model, sequences[first : first + size])
            found += apply_head(self._model, hidden).tolist()
        return found


class SentimentJudge:
    """It stands in for a person's taste."""

    def __init__(self, machine: Machine) -> None:
        folder = model_folder(CLASSIFIER, weights=True)
        quiet_transformers()
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.model = AutoModelForSequenceClassification.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True
        ).to(machine.device)

    @torch.no_grad()
    def positive(self, texts: list[str]) -> list[float]:
        """The probability that each text is positive."""
        probabilities: list[float] = []
        for start in range(0, len(texts), 64):
            batch = self.tokenizer(
                texts[start : start + 64], padding=True, truncation=True, return_tensors="pt"
            )
            classes = self.model(**batch.to(self.model.device)).logits.float().softmax(dim=-1)
            probabilities += classes[:, self.model.config.label2id["POSITIVE"]].tolist()
        return probabilities
