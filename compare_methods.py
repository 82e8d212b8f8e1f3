"""One reward, three ways: best-of-n, DPO and GRPO, all from the same SFT model.

Reads checkpoints/sft and its prompts. Writes the trained models, results.json and reward_vs_kl.png
in reports/methods.

The one idea: any method can buy reward by moving further from the reference. So compare what each
one gets for its KL, and what it costs in time.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from data_loader import in_groups
from dpo_train import train_dpo
from evaluate import sampled_kl
from grpo_train import train_grpo
from rewards import REWARDS
from rollouts import Episode, roll_out
from support.cli import run_script
from support.console import heading, say, show_table
from support.data.loading import Data, load_data
from support.errors import UserError
from support.evaluation.experiments import plot_methods
from support.evaluation.metrics import Estimate, estimate, mean_by_prompt
from support.lm.devices import Machine, set_up_machine
from support.lm.models import Model, load_model
from support.outputs import check_outputs, write_results
from support.reward.loading import load_reward, with_scorable_rows
from support.reward.scorer import Scorer, cut_off_last
from support.rows.records import fair_draw
from support.settings import (
    SFT_DIR,
    USUAL_REPLY,
    DataSettings,
    MachineSettings,
    OutputSettings,
    Rewards,
    TwoOrMore,
)
from utils import Sampling


@dataclass(frozen=True, kw_only=True)
class MethodSettings(OutputSettings, MachineSettings):
    model: str = str(SFT_DIR)
    """The model to start from, which is also the reference."""
    reward: Rewards = ("one-sentence",)
    """What a good reply is: a name in rewards.py, FILE.py:FUNCTION, or a reward model's folder."""
    output_dir: Path = Path("reports/methods")
    """Where the models and the results go."""
    num_samples: TwoOrMore = 16
    """The largest n of best-of-n. Each power of two up to it is measured."""
    dpo_betas: tuple[PositiveFloat, ...] = (0.3,)
    """Train one DPO model for each."""
    grpo_betas: tuple[NonNegativeFloat, ...] = (0.0, 0.2)
    """Train one GRPO model for each."""
    max_steps: PositiveInt | None = None
    """Optimizer steps of every run. By default each script's own."""
    max_rows: PositiveInt = 100
    """Most validation prompts to measure on."""
    max_new_tokens: PositiveInt | None = None
    """Cut a reply off after this many tokens. By default the data's longest answer, with room to
    spare, else 256."""


@dataclass
class _Round:
    """One sampled reply to each validation prompt."""

    episodes: list[Episode]
    rewards: list[float]
    seconds: float


def best_of_n_kl(n: int) -> float:
    """An upper bound on KL(best-of-n || reference), whatever the reward (Beirami et al., 2024)."""
    return math.log(n) - (n - 1) / n


class _Judge:
    def __init__(
        self, settings: MethodSettings, data: Data, reward: Scorer, machine: Machine
    ) -> None:
        self.template, self.reward, self.machine = data.template, reward, machine
        self.seed = settings.seed
        unseen = (r for r in data.held_out if not (data.parent and data.parent.has_trained_on(r)))
        self.rows = fair_draw(unseen, settings.max_rows)
        limits = filter(None, (data.reply_limit, reward.reply_tokens))
        room = settings.max_new_tokens or max(limits, default=USUAL_REPLY)
        self.sampling = Sampling(max_new_tokens=room, temperature=1.0)

    def sample(self, model: Model, number: int) -> _Round:
        start, prompts = time.perf_counter(), [row.prompt for row in self.rows]
        with self.machine.autocast():
            episodes = roll_out(model, self.template, prompts, self.sampling, self.seed + number)
        rewards = list(map(self.reward, self.rows, (each.reply for each in episodes)))
        return _Round(episodes, rewards, time.perf_counter() - start)

    def put_cut_off_last(self, rounds: list[_Round]) -> None:
        """Across all methods, or one could win by its replies that never end."""
        rewards = [reward for each in rounds for reward in each.rewards]
        stops = [episode.stops for each in rounds for episode in each.episodes]
        ranked = iter(cut_off_last(rewards, stops, self.reward.full_marks))
        for each in rounds:
            each.rewards = list(islice(ranked, len(each.rewards)))

    def mean(self, values: Sequence[float], may_be_share: bool = True) -> Estimate:
        """With a 95% interval. The values go round the prompts, once or more."""
        keys = [row.key for row in self.rows] * (len(values) // len(self.rows))
        return estimate(mean_by_prompt(values, keys), may_be_share=may_be_share)

    def best_of(self, n: int, rounds: list[_Round]) -> dict[str, Any]:
        """Every answer takes n samples, and of those that end, the best is kept."""
        tries = [group for group in in_groups(rounds, n) if len(group) == n]
        best = [
            max((each.episodes[row].stops, each.rewards[row]) for each in group)
            for group in tries
            for row in range(len(self.rows))
        ]
        return {
            "method": "best-of-n",
            "reward": self.mean([reward for _, reward in best]),
            "stops": self.mean([stopped for stopped, _ in best]),
            "kl": dict.fromkeys(("value", "low", "high"), best_of_n_kl(n)),
            "training_seconds": 0.0,
            "answering_seconds": n * sum(each.seconds for each in rounds) / len(rounds),
        }

    def describe(self, policy: Model, reference: Model, rounds: list[_Round]) -> dict[str, Any]:
        with self.machine.autocast():
            ratios = sampled_kl(policy, reference, [e for each in rounds for e in each.episodes])
        return {
            "kl": self.mean(ratios, may_be_share=False),
            "examples": [episode.reply for episode in rounds[0].episodes],
            "examples_stop": [episode.stops for episode in rounds[0].episodes],
        }


def main(settings: MethodSettings) -> None:
    machine, folder = set_up_machine(settings), settings.output_dir
    reward = load_reward(settings.reward, REWARDS, settings)
    data = load_data(DataSettings(), settings.model, keep_template=True, reply=False)
    judge = _Judge(settings, with_scorable_rows(data, reward), reward, machine)
    if not judge.rows:
        raise UserError(
            f"{settings.model} has no validation rows. Train it with --val-fraction 0.1."
        )
    files = [folder / "results.json", folder / "reward_vs_kl.png"]
    check_outputs(files, settings.overwrite, data.settings.data)
    reference = load_model(settings.model, data.template, machine)

    heading("best-of-n")
    rounds = [judge.sample(reference, number) for number in range(settings.num_samples)]

    samples, trained = {}, {}
    shared = ("reward", "max_steps", "max_new_tokens", "device", "precision", "seed", "overwrite")
    options = {name: getattr(settings, name) for name in shared}
    options |= {"check_prompts": 0, "eval_every": 10**9}  # all prompts, and the last weights
    runs = [("DPO", train_dpo, settings.dpo_betas), ("GRPO", train_grpo, settings.grpo_betas)]
    for method, train, betas in runs:
        for beta in betas:
            heading(name := f"{method}, beta {beta:g}")
            start, output = time.perf_counter(), folder / f"{method.lower()}-beta-{beta:g}"
            policy = train(settings.model, output, beta=beta, **options)
            cost = {"method": method, "training_seconds": time.perf_counter() - start}
            samples[name] = [judge.sample(policy, number) for number in range(2)]
            trained[name] = cost | judge.describe(policy, reference, samples[name])
            del policy

    judge.put_cut_off_last([*rounds, *chain(*samples.values())])
    sizes = (2**power for power in range(settings.num_samples.bit_length()))
    results = {f"best of {n}" if n > 1 else "SFT": judge.best_of(n, rounds) for n in sizes}
    results |= {name: judge.best_of(1, samples[name]) | each for name, each in trained.items()}

    heading(f"Sampled replies to {len(judge.rows)} validation prompts")
    rows = [
        [
            name,
            *(f"{each[metric]['value']:.2f}" for metric in ("reward", "kl")),
            f"{each['stops']['value']:.0%}",
            *(f"{each[f'{job}_seconds']:.0f}" for job in ("training", "answering")),
        ]
        for name, each in results.items()
    ]
    show_table(["", "reward", "KL", "stops", "seconds to train", "to answer"], rows)
    say("For best-of-n, the KL is an upper bound.")
    numbers = {"format_version": 1, "reward": reward.shown_name, "models": results}
    write_results(files, numbers, plot_methods(results, reward.shown_name), settings.overwrite)
    say(f"Saved results.json and reward_vs_kl.png in {folder}.")


if __name__ == "__main__":
    run_script(main, MethodSettings, __doc__)
