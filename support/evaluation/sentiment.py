"""The classifier that stands in for a person's taste in the sentiment experiment."""

import torch

from support.lm.devices import Machine
from support.lm.hub import model_folder, quiet_transformers

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class SentimentJudge:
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
