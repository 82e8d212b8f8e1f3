"""The flags of evaluate.py."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pydantic import PositiveInt

from support.errors import UserError
from support.evaluation.text_metrics import ENDS_WITH_EXAMPLE
from support.lm.constraints import ConstraintSettings
from support.settings import DataSettings, MachineSettings, OutputSettings, Rewards, ToolSettings


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(
    OutputSettings, ConstraintSettings, ToolSettings, DataSettings, MachineSettings
):
    val_fraction: ClassVar[None] = None  # type: ignore[misc]
    val_data: ClassVar[None] = None  # type: ignore[misc]

    models: list[str] = field(default_factory=list)
    """Folders or Hugging Face names, each compared with the earlier one that it was trained from,
    or else with the one before it. By default the base model, checkpoints/sft, and checkpoints/dpo
    if it was trained from that."""
    teacher: str | None = None
    """The model that the last one learned from, to show beside it: a folder or a Hugging Face name.
    It is asked in its own template."""
    teacher_system: str | None = None
    """The system prompt that the teacher was given."""
    pairs: Path | None = None
    """Preference pairs to rank. By default the pairs that the DPO run held out."""
    reference: str | None = None
    """The model that KL and rewards are measured from. By default the one DPO started from, else
    the first."""
    output_dir: Path = Path("reports")
    """Where the report goes."""
    max_rows: PositiveInt | None = None
    """Most rows, and most pairs, to score. By default 200, but where the reward checks answers,
    every row gets a greedy reply."""
    max_new_tokens: PositiveInt | None = None
    """A reply that has not ended after this many tokens is cut off. By default the longest answer
    in these rows or in the models' training data, with room to spare, else 256, and at least what
    the reward asks for."""
    reward: Rewards = ()
    """A name in rewards.py, FILE.py:FUNCTION, or a reward model's folder. By default the one that
    the last model was trained for, though a file runs only if you name it. Without one, that of
    dpo_train.py. Several are summed, and NAME=0.2 gives one a weight."""
    samples: PositiveInt | None = None
    """Sample this many replies to each prompt, and report pass@k: the chance that one of k is
    right. A right reply ends, and gets 1 from the reward."""
    habit: str = ENDS_WITH_EXAMPLE
    """A regular expression to count in greedy replies. By default a closing 'For example, ...'."""
    all_metrics: bool = False
    """Where the reward checks the answers to over 40 rows, also measure the perplexities, KL and
    sampled ROUGE-L, which take longer than the answers do."""
    multiple_choice: bool = False
    """Also test what each model knows, on 100 shipped questions about programming."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.teacher_system and not self.teacher:
            raise UserError("--teacher-system is for a --teacher. Name one, or drop it.")
        try:
            re.compile(self.habit)
        except re.error as error:
            raise UserError(f"--habit is no regular expression ({error}). Correct it.") from None
