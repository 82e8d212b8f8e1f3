"""How does loss fall with a model's size N and its training tokens D? Measure, fit and predict.

Reads plain text. Pretrains a grid of small models and one larger one in checkpoints/scaling, and
writes scaling_laws.png and scaling_laws.json beside them. The JSON (format_version 1) has the law,
the grid, the larger run and its predicted_loss. N counts every parameter, embeddings too. If you
stop the command, it goes on from there when you run it again.

The one idea (Hoffmann et al., 2022): L = E + A / N^alpha + B / D^beta. E is what no model could
predict, the second term is the price of being small, and the third of having read little.
"""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from pretrain import PretrainSettings, train
from support.checkpoint.recipe import fingerprint
from support.cli import run_script
from support.console import say, show_table, silenced, warn
from support.errors import UserError
from support.evaluation.experiments import plot_scaling, read_summary
from support.outputs import check_outputs, write_results
from support.pretraining.corpus import prepare_text
from support.settings import DataSettings, MachineSettings, OutputSettings, TwoOrMore

FORMAT_VERSION = 1
HEAD_WIDTH = 16
EXPONENTS = 0.02, 2.0  # the range that the fit searches


@dataclass(frozen=True, kw_only=True)
class ScalingSettings(OutputSettings, DataSettings, MachineSettings):
    max_length: ClassVar[None] = None  # type: ignore[misc]
    template: ClassVar[None] = None  # type: ignore[misc]
    system: ClassVar[None] = None  # type: ignore[misc]

    data: tuple[Path, ...] = ()
    """The text, as for pretrain.py. It should be about as long as the largest budget."""
    widths: list[int] = field(default_factory=lambda: [16, 32, 48, 64])
    """The grid's sizes, as multiples of 16. The predicted run is half as wide again."""
    budgets: list[int] = field(default_factory=lambda: [100_000, 200_000, 400_000, 800_000])
    """The grid's numbers of training tokens. The predicted run gets twice the largest."""
    n_layer: PositiveInt = 2
    """The depth of every model."""
    block_size: TwoOrMore = 32
    """Tokens in a window."""
    batch_size: PositiveInt = 12
    """Windows in a step."""
    learning_rate: PositiveFloat = 5e-3
    """The peak learning rate of every run."""
    output_dir: Path = Path("checkpoints/scaling")
    """Where the runs and the results go. Runs that are already there are not repeated."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(len(set(self.widths)), len(set(self.budgets))) < 3:
            raise UserError(
                "An exponent needs three points. Give 3 or more --widths and --budgets."
            )
        if any(width < 1 or width % HEAD_WIDTH for width in self.widths):
            raise UserError(f"A head is {HEAD_WIDTH} wide. Make --widths multiples of that.")
        if min(self.budgets) < (step := self.batch_size * self.block_size):
            raise UserError(f"One step reads {step:,} tokens. Make --budgets at least that.")


class Point(NamedTuple):
    size: int  # N
    tokens: int  # D
    loss: float


@dataclass
class Law:
    E: float
    A: float
    B: float
    alpha: float
    beta: float

    def loss(self, size: Any, tokens: Any) -> Any:
        return self.E + self.A / size**self.alpha + self.B / tokens**self.beta

    def best_size(self, compute: Any) -> Any:
        """Training costs 6ND operations. Put D = compute / 6N into the law, and set dL/dN to 0."""
        balance = self.alpha * self.A / (self.beta * self.B)
        return (balance * (compute / 6) ** self.beta) ** (1 / (self.alpha + self.beta))


def fit_law(points: list[Point]) -> Law:
    """With the exponents fixed, the law is linear in E, A and B, and least squares finds them.
    So try a grid of exponents, and then finer grids around the best."""
    sizes, tokens, losses = np.array(points, dtype=float).T

    def candidates(alpha: float, beta: float) -> list[Law]:
        terms = np.stack([np.ones_like(sizes), sizes**-alpha, tokens**-beta], axis=1)
        scale = terms.max(axis=0)  # columns of like size keep least squares precise
        free = np.linalg.lstsq(terms / scale, losses)[0] / scale
        floorless = np.linalg.lstsq((terms / scale)[:, 1:], losses)[0] / scale[1:]
        found = free.tolist(), [0.0, *floorless.tolist()]
        return [Law(E, A, B, alpha, beta) for E, A, B in found if E >= 0 and A > 0 and B > 0]

    falls = all(np.cov(np.log(by), losses)[0, 1] < 0 for by in (sizes, tokens))
    centre, reach = (1.0, 1.0), 1.0
    for _ in range(8):
        axes = [np.linspace(at - reach, at + reach, 21).clip(*EXPONENTS).tolist() for at in centre]
        laws = [law for alpha, beta in product(*axes) for law in candidates(alpha, beta)]
        if not (falls and laws):
            raise UserError(
                "Loss does not fall with both size and tokens, so there is no law to fit. Use a "
                "longer text, or larger --budgets."
            )
        best = min(laws, key=lambda law: ((law.loss(sizes, tokens) - losses) ** 2).sum())
        centre, reach = (best.alpha, best.beta), reach / 3
    return best


def shared_settings(settings: ScalingSettings) -> PretrainSettings:
    """What all the runs have in common. Another text or setting gets another folder of runs."""
    names = ("n_layer", "block_size", "batch_size", "learning_rate", "precision", "seed")
    shared = {name: getattr(settings, name) for name in names}
    of_data = {each.name for each in fields(DataSettings)}
    reading = {name: value for name, value in vars(settings).items() if name in of_data}
    folders: dict[str, Any] = dict.fromkeys(("tokens_dir", "output_dir"), settings.output_dir)
    run = PretrainSettings(device=settings.device, **folders, **reading, **shared)
    text = prepare_text(run)
    if not len(text.held_out_windows):
        raise UserError("The law is fitted to validation loss. Add text, or raise --val-fraction.")
    if (passes := 2 * max(settings.budgets) / len(text.windows.tokens)) > 2:
        warn(
            f"the largest run reads the text {passes:.0f} times, but the law is about new tokens. "
            "Give a longer text as --data."
        )
    # The folder's name is stored with its runs, so what goes into it must stay as it is.
    reading["prompt_column"] = " ".join(settings.prompt_column) or None
    # These are in the fingerprint.
    unnamed = ("data", "val_data", "label_is", "answer_list", "other_text")
    named = {n: str(value) for n, value in reading.items() if n not in unnamed and value != ()}
    folder = f"runs-{fingerprint([*text.facts.values(), named, shared])[:8]}"
    return replace(run, output_dir=settings.output_dir / folder, resume=True)


def measure(width: int, budget: int, shared: PretrainSettings) -> Point:
    """Each budget is a run of its own, since a run's learning rate must fall to zero at its end."""
    per_step = shared.batch_size * (shared.block_size or 1)
    steps = budget // per_step
    run = replace(
        shared,
        n_embd=width,
        n_head=width // HEAD_WIDTH,
        max_steps=steps,
        eval_every=steps,
        output_dir=shared.output_dir / f"width-{width}-tokens-{budget}",
    )
    with silenced():
        train(run)
    summary = read_summary(run.output_dir)
    loss = summary.curve[-1][1]
    point = Point(summary.parameters, steps * per_step, loss)
    say(f"width {width:>3}  N {point.size:>9,}  D {point.tokens:>9,}  validation loss {loss:.3f}")
    return point


def main(settings: ScalingSettings) -> dict[str, Any]:
    widths, budgets = sorted(set(settings.widths)), sorted(set(settings.budgets))
    files = [settings.output_dir / f"scaling_laws.{kind}" for kind in ("json", "png")]
    check_outputs(files, settings.overwrite, [*settings.data, settings.val_data])
    shared = shared_settings(settings)
    points = [measure(width, budget, shared) for width, budget in product(widths, budgets)]
    law = fit_law(points)
    misfit = max(abs(law.loss(point.size, point.tokens) - point.loss) for point in points)
    say(f"\nL = {law.E:.3f} + {law.A:.4g} / N^{law.alpha:.3f} + {law.B:.4g} / D^{law.beta:.4f}")
    say(f"Its largest error on the grid is {misfit:.3f}. Now a run that it was not fitted on:\n")
    larger = measure(math.ceil(1.5 * widths[-1] / HEAD_WIDTH) * HEAD_WIDTH, 2 * budgets[-1], shared)
    predicted = law.loss(larger.size, larger.tokens)
    error = predicted - larger.loss
    say(f"The law predicted {predicted:.3f}: an error of {error:+.3f}, {error / larger.loss:+.1%}.")

    costs = [6 * point.size * point.tokens for point in (points[0], points[-1], larger)]
    best = [(cost, law.best_size(cost)) for cost in costs]
    rows = [(f"{cost:.1e}", f"{size:,.0f}", f"{cost / 6 / size:,.0f}") for cost, size in best]
    show_table(["operations", "best N, by the law", "and D"], rows)
    if law.E == 0 or {law.alpha, law.beta} & set(EXPONENTS):
        warn("E or an exponent is at the end of its range: this grid does not pin the law down.")
    warn("five numbers from a few tiny runs describe those runs. They say nothing of large models.")

    results = {"format_version": FORMAT_VERSION, "law": asdict(law), "predicted_loss": predicted}
    results |= {"grid": [point._asdict() for point in points], "larger": larger._asdict()}
    write_results(files, results, plot_scaling(law, points, larger), settings.overwrite)
    say(f"Wrote {files[1]} and {files[0].name}.")
    return results


if __name__ == "__main__":
    run_script(main, ScalingSettings, __doc__)
