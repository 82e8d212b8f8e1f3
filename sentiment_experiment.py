"""The controlled sentiment experiment of the DPO paper (Rafailov et al., 2023), in small.

Reads GPT-2, a sentiment classifier and the openings of film reviews. Writes a DPO model for each
beta, results.json and reward_vs_kl.png in reports/sentiment.

The one idea: here the true reward is known, since it is the classifier's. DPO sees only which of
two continuations scored higher. So we can measure how much reward each beta buys, and how far from
the reference it has to go for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from data_loader import in_groups
from dpo_train import train_dpo
from evaluate import sampled_kl
from rollouts import Episode, roll_out
from support.cli import run_script
from support.console import heading, say, show_table
from support.data.loading import is_held_out
from support.errors import UserError
from support.evaluation.experiments import plot_frontier
from support.evaluation.metrics import estimate, mean_by_prompt
from support.lm.devices import Machine, set_up_machine
from support.lm.models import Model, load_model
from support.lm.templates import Template
from support.outputs import check_outputs, write_results, writing
from support.reward.learned import SentimentJudge
from support.rows.files import read_text
from support.rows.pair_files import write_pairs
from support.rows.reading import PROJECT
from support.rows.records import Record
from support.settings import GPT2, MachineSettings, OutputSettings, Share, TwoOrMore
from utils import Sampling, load_tokenizer

# Near-ties are the classifier's noise more than a preference.
MIN_GAP = 0.5


@dataclass(frozen=True, kw_only=True)
class SentimentSettings(OutputSettings, MachineSettings):
    model: str = GPT2
    """The model to start from, which is also the reference."""
    data: Path = PROJECT / "support" / "data" / "review_openings.txt"
    """Openings of reviews, one to a line."""
    output_dir: Path = Path("reports/sentiment")
    """Where the pairs, the models and the results go."""
    betas: tuple[PositiveFloat, ...] = (0.05, 0.2, 1.0)
    """Train one model for each."""
    learning_rate: PositiveFloat = 5e-5
    """The peak learning rate of every run."""
    val_fraction: Share = 0.2
    """Share of the openings to hold out."""
    num_samples: TwoOrMore = 4
    """Continuations of each opening."""
    max_new_tokens: PositiveInt = 20
    """Length of a continuation."""


def review(episode: Episode) -> str:
    return f"{episode.prompt}{episode.reply}"


@dataclass
class Experiment:
    settings: SentimentSettings
    machine: Machine
    template: Template
    judge: SentimentJudge

    def sample(self, model: Model, openings: list[str]) -> list[tuple[Episode, float]]:
        """Several continuations of each, with the probability that the review is positive."""
        prompts = [opening for opening in openings for _ in range(self.settings.num_samples)]
        sampling = Sampling(temperature=1.0, max_new_tokens=self.settings.max_new_tokens)
        with self.machine.autocast():
            episodes = roll_out(model, self.template, prompts, sampling, self.settings.seed)
            return list(zip(episodes, self.judge.positive([*map(review, episodes)]), strict=True))

    def make_pairs(self, reference: Model, openings: list[str]) -> Iterator[Record]:
        """Every two continuations of one opening that the classifier clearly tells apart."""
        for samples in in_groups(self.sample(reference, openings), self.settings.num_samples):
            ranked = sorted(samples, key=lambda sample: -sample[1])
            for (good, high), (bad, low) in combinations(ranked, 2):
                if high - low >= MIN_GAP and good.reply.strip() and bad.reply.strip():
                    yield Record(good.prompt, good.reply, bad.reply, ids=(good.ids, bad.ids))

    def measure(self, model: Model, reference: Model, openings: list[str]) -> dict[str, Any]:
        """Mean reward, and KL(model || reference), on the model's own continuations."""
        episodes, rewards = zip(*self.sample(model, openings), strict=True)
        with self.machine.autocast():
            ratios = sampled_kl(model, reference, episodes)
        prompts = [episode.prompt for episode in episodes]
        return {
            "reward": estimate(mean_by_prompt(rewards, prompts)),
            "kl": estimate(mean_by_prompt(ratios, prompts), may_be_share=False),
            "examples": list(map(review, episodes[:: self.settings.num_samples])),
        }


def main(settings: SentimentSettings) -> None:
    machine, folder = set_up_machine(settings), settings.output_dir
    train: list[str] = []
    held_out: list[str] = []
    for opening in filter(None, map(str.strip, read_text(settings.data).split("\n"))):
        is_val = is_held_out(Record(opening, "").key, settings.val_fraction)
        (held_out if is_val else train).append(opening)
    if not (train and held_out):
        raise UserError(f"{settings.data} does not split in two. Add lines, or see --val-fraction.")
    pairs, files = folder / "pairs.jsonl", [folder / "results.json", folder / "reward_vs_kl.png"]
    check_outputs([*files, pairs], settings.overwrite, [settings.data])

    template = Template("none", load_tokenizer(settings.model))
    reference = load_model(settings.model, template, machine)
    experiment = Experiment(settings, machine, template, SentimentJudge(machine))
    say(f"Sampling and ranking for {len(train)} openings; {len(held_out)} more are held out ...")
    with writing([pairs], settings.overwrite) as [draft]:
        write_pairs(experiment.make_pairs(reference, train), draft)

    results = {"reference": experiment.measure(reference, reference, held_out)}
    shared = ("learning_rate", "device", "precision", "seed", "overwrite")
    options = {name: getattr(settings, name) for name in shared}
    # We want the last weights, however far they have moved, so no prompts are set aside.
    options |= {"check_prompts": 0, "val_fraction": 0, "template": "none", "log_every": 25}
    for beta in settings.betas:
        heading(f"beta {beta}")
        policy = train_dpo(settings.model, folder / f"beta-{beta}", pairs, beta, **options)
        results[f"beta {beta}"] = experiment.measure(policy, reference, held_out)
        del policy

    heading("On validation openings")
    rows = [
        [name, f"{each['reward']['value']:.3f}", f"{each['kl']['value']:.2f}", each["examples"][0]]
        for name, each in results.items()
    ]
    show_table(["", "P(positive)", "KL", "A sample"], rows, lines=True)
    numbers = {"format_version": 1, "models": results}
    write_results(files, numbers, plot_frontier(results), settings.overwrite)
    say(f"Saved results.json and reward_vs_kl.png in {folder}.")


if __name__ == "__main__":
    run_script(main, SentimentSettings, __doc__)
