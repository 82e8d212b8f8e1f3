"""The rows that a student learns from, and which of a teacher's replies are usable."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from support.checkpoint.recipe import fingerprint
from support.console import count, say, warn
from support.data.lengths import fit_rows
from support.data.loading import Data, Needs, with_defaults
from support.errors import UserError
from support.lm.templates import Template
from support.reward.answers import as_compared, closed_set, is_json
from support.reward.loading import (
    MOST_SCORED,
    Rules,
    read_with_reward,
    reward_for_answers,
    shipped_reward,
)
from support.reward.scorer import Scorer
from support.rows.records import Record, fair_draw
from support.run.folder import check_output_dir
from support.settings import USUAL_REPLY
from support.teaching.teacher import Teacher, Write, ask_once, open_teacher, without_room

ROWS_FILE = "teacher_rows.jsonl"


@dataclass(frozen=True, kw_only=True)
class Course:
    """What a student learns from. Rows that still have no reply are for it to answer."""

    data: Data
    teacher: Teacher
    reward: Scorer | None  # that measures it on the validation rows
    taught: Sequence[Record] = ()  # the rows whose replies the teacher wrote
    seconds: float = 0.0  # that those took, whenever they were written


def load_course(settings: Any, rules: Rules, write: Write) -> Course:
    data, reward = _read(settings, rules)
    teacher = open_teacher(settings, data.settings.system)
    asked = [row for row in data.train if not row.has_reply]
    if not asked:
        raise UserError(
            "Every training row has a reply, so there is nothing to ask the teacher. Pass a file "
            "of questions as --data."
        )
    drawn = fair_draw(data.held_out, MOST_SCORED)
    checked, scored = _what_it_scores(reward, asked, drawn, data)
    way = settings.learn_from
    facts = data.facts | {"teacher": fingerprint([teacher.fingerprint, teacher.system])}
    data = replace(data, facts=facts)
    labelled = len(data.train) - len(asked)
    as_given = f", and {count(labelled, 'labelled row')} as given" * bool(labelled)
    say(f"Learning from the teacher's {way} on {count(len(asked), 'question')}{as_given}.")

    taught, seconds = list[Record](), 0.0
    if way == "probabilities":
        data = _for_probabilities(data, teacher, bool(checked))
    else:
        if not settings.resume:  # a refusal should come before the teacher is paid
            check_output_dir(settings, rows=[ROWS_FILE])
        asked += [row for row in drawn if not row.answer_text]
        room = settings.max_new_tokens or (teacher.run and teacher.run.reply_limit) or USUAL_REPLY
        replies, seconds = ask_once(teacher, asked, room, settings.output_dir, write)
        data, taught = _with_usable(data, teacher, asked, replies, reward, checked)

    data = with_defaults(data, settings, reward)
    drawn, keys = fair_draw(data.held_out, MOST_SCORED), {row.key for row in scored}
    if not (scored := [row for row in drawn if row.key in keys]):
        # With no reward, it is measured by how often it agrees with a label or the teacher.
        scored = [row for row in drawn if row.answer_text or way == "probabilities"]
        reward = shipped_reward(reward_for_answers(scored, rules), rules)
    data = replace(data, scored=scored)
    return Course(data=data, teacher=teacher, reward=reward, taught=taught, seconds=seconds)


def _read(settings: Any, rules: Rules) -> tuple[Data, Scorer | None]:
    """With a reward, a bare answer such as "42" is there to check a reply, and is not one."""
    data, reward = read_with_reward(settings, rules, Needs(reply=False, may_mix=True))
    for row in data.train + data.held_out:
        if row.kind != "reply":
            raise UserError(
                f"{row.place('The data')}: this row is plain text, and no question. Name the "
                "questions' column with --prompt-column."
            )
        turns = () if isinstance(row.prompt, str) else row.prompt
        if settings.teacher_url and any(turn.uses_tools or turn.continues for turn in turns):
            raise UserError(
                f"{row.place('The data')}: a server is sent no tools and no begun reply. Give a "
                "folder or a Hugging Face name as --teacher."
            )
    train, held_out = (
        [replace(row, reply="") if reward and row.answer_is_reply else row for row in rows]
        for rows in (data.train, data.held_out)
    )
    return replace(data, train=train, held_out=held_out), reward


def _what_it_scores(
    reward: Scorer | None, asked: list[Record], held_out: list[Record], data: Data
) -> tuple[list[Record], list[Record]]:
    """Of the questions, and of the validation rows. A reward may need an answer that some lack."""
    if not reward:
        return [], []

    def may_score(row: Record) -> bool:
        return bool(row.answer_text) or not any(t.fault(row, row.cells[0]) for t in reward.terms)

    checked, scored = (
        reward.check_answers(list(filter(may_score, rows)), data.settings.skip_bad_rows)
        for rows in (asked, held_out)
    )
    if not (checked or scored):
        reward.check_answers(asked)  # it names what is missing
    if unchecked := len(asked) - len(checked):
        say(f"The reward needs an answer, so it cannot check {count(unchecked, 'question')}.")
    return checked, scored


def _for_probabilities(data: Data, teacher: Teacher, is_checked: bool) -> Data:
    if not (teacher.checkpoint and _share_tokens(teacher.template, data.template)):
        raise UserError(
            "Learning from probabilities needs a teacher on this machine with the student's "
            "vocabulary. Pass --learn-from text."
        )
    if is_checked:
        raise UserError("--reward checks the teacher's replies. Drop it, or --learn-from text.")
    limits = data.reply_limit, teacher.checkpoint.known_reply_limit
    limit = max(filter(None, limits), default=None)
    room = data.settings.max_new_tokens or limit or USUAL_REPLY
    asked = [row for row in data.train + data.held_out if not row.has_reply]
    too_long = without_room(teacher, asked, room)
    train, held_out = ([r for r in p if id(r) not in too_long] for p in (data.train, data.held_out))
    if too_long:
        warn(f"left out {count(len(too_long), 'question')} too long for the teacher's context.")
    if (parent := data.parent) and parent.labels:  # it may learn any that the teacher knows
        theirs = teacher.run and teacher.run.labels
        parent = replace(parent, labels=sorted({*parent.labels, *theirs}) if theirs else None)
    return replace(data, train=train, held_out=held_out, reply_limit=limit, parent=parent)


def _share_tokens(teacher: Template, student: Template) -> bool:
    """Whether a reply is the same ids to both, but for one end token."""
    return (
        teacher.tokenizer.fingerprint == student.tokenizer.fingerprint
        and len(teacher.end_ids) == len(student.end_ids) == 1
        and teacher.around_reply == student.around_reply
    )


def _with_usable(
    data: Data,
    teacher: Teacher,
    rows: list[Record],
    replies: list[tuple[str, bool] | None],
    reward: Scorer | None,
    checked: list[Record],
) -> tuple[Data, list[Record]]:
    """The rows with the teacher's replies, and without those whose reply is of no use."""
    labelled, to_check = [row for row in data.train if row.has_reply], set(map(id, checked))
    labels = closed_set(labelled, data.parent) if labelled else data.parent and data.parent.labels
    valid = {as_compared(label).casefold(): label for label in labels or ()}
    if teacher.run and teacher.run.labels:  # it is held to its own
        valid = {}
    wants_json = labelled and all(is_json(as_compared(row.reply)) for row in labelled)

    def fault(row: Record, text: str, stops: bool) -> str:
        if not stops:
            return "cut off (see --max-new-tokens)"
        if not as_compared(text):
            return "empty or refused"
        if valid and as_compared(text).casefold() not in valid:
            return "not among the student's labels"
        if wants_json and not is_json(as_compared(text)):
            return "not JSON"
        if id(row) in to_check and reward and reward(row, text) <= 0:
            return "failed by --reward"
        return ""

    answered, faults = {}, Counter[str]()
    for row, reply in zip(rows, replies, strict=True):
        if reason := fault(row, *reply) if reply else "turned down or too long for the teacher":
            faults[reason] += 1
        elif reply:
            text = valid.get(as_compared(reply[0]).casefold(), reply[0])
            answered[id(row)] = replace(
                row, reply=text, given_answer=row.given_answer if row.answer_text else text
            )
    reasons = ", ".join(f"{number:,} {reason}" for reason, number in faults.most_common())
    train = [answered.get(id(r), r) for r in data.train if r.has_reply or id(r) in answered]
    if len(train) == len(labelled):
        raise UserError(f"No reply of the teacher can be used: {reasons}. See --teacher-system.")
    if faults:
        warn(f"left out {faults.total():,} of the teacher's {len(rows):,} replies: {reasons}.")
    train, held_out = (
        fit_rows(part, data.template, data.settings.max_length, may_cut_replies=False)
        for part in (train, [answered.get(id(row), row) for row in data.held_out])
    )
    return replace(data, train=train, held_out=held_out), list(answered.values())
