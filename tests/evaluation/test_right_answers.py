"""Where a reward checks answers: pass@k, the rows fixed and broken, and what leads the report."""

import json
import shutil
import sys
from itertools import combinations, cycle
from pathlib import Path
from statistics import fmean

import pytest
from conftest import MARKUP, read_jsonl, write_jsonl

import evaluate
from evaluate import evaluate_models
from rewards import REWARDS
from sft_train import train_sft
from support.errors import UserError
from support.evaluation.lineup import choose_lineup
from support.evaluation.metrics import PromptRow, Reply
from support.evaluation.report import plot_comparison
from support.evaluation.settings import EvaluateSettings
from support.evaluation.standing import hand_over
from support.rows.records import Record

CUT = "..."  # a scripted reply that closes with this does not end


def same_number(reply, answer):
    return float(reply.split()[-1:] == [answer])


def brief(reply):
    return float(len(reply.split()) == 1)


def sums(rows):
    """The answer to question n is n."""
    rows = [{"question": f"Q {n}", "response": f"So {n}", "answer": str(n)} for n in range(rows)]
    return write_jsonl(Path("sums.jsonl"), rows)


def right_on(*numbers):
    return lambda n: f"So {n if n in numbers else 'no'}"


@pytest.fixture
def scripted(tiny, monkeypatch):
    """Makes a model of each function, which maps a question's number to its reply.

    Of a list of replies, the first is the greedy one, and samples go through all of them. A tuple
    is a reply and its confidence.
    """

    def make(**scripts):
        def write(model, template, prompts, *_):
            script, turns = scripts[Path(model.name_or_path).name], {}
            for prompt in prompts:
                last = prompt[-1].text.split()[-1]
                texts = script(int(last)) if last.isdigit() else "Hello."
                texts, confidence = texts if isinstance(texts, tuple) else (texts, 0.5)
                texts = [texts] if isinstance(texts, str) else texts
                text = next(turns.setdefault(last, cycle(texts)))
                ends = not text.endswith(CUT)
                text = text.removesuffix(CUT)
                yield Reply(template.encode_reply(text, ends=ends), text, ends, confidence)

        monkeypatch.setattr(evaluate, "write_replies", lambda *given: list(write(*given)))
        return [
            str(name if Path(name).exists() else shutil.copytree(tiny, name)) for name in scripts
        ]

    return make


def values(summary, label):
    return {name: found["value"] for name, found in summary["models"][label]["figures"].items()}


def prompts(summary, places):
    return [summary["replies"][place]["prompt"] for place in places]


# pass@k


def test_the_reports_pass_at_k_is_the_share_of_all_subsets_with_a_right_sample(scripted):
    marks = [[True] * n + [False] * (6 - n) for n in range(7)]
    models = scripted(a=lambda n: [f"So {n}" if right else "So no" for right in marks[n]])
    found = evaluate_models(sums(7), models=models, reward=same_number, samples=6)
    expected = {
        f"pass@{k}": fmean(any(each) for row in marks for each in combinations(row, k))
        for k in (1, 2, 4, 6)
    }
    ours = {name: value for name, value in values(found, "a").items() if "@" in name}
    assert ours == pytest.approx(expected)
    assert [row["replies"]["a"]["right_samples"] for row in found["replies"][3:]] == [*range(7)]


def test_a_sample_that_was_cut_off_is_never_right(scripted):
    models = scripted(a=lambda n: [f"So {n}{CUT}", f"So {n}"])
    found = values(evaluate_models(sums(3), models=models, reward=same_number, samples=2), "a")
    assert (found["full_marks"], found["pass@1"], found["pass@2"]) == (0, 0.5, 1)


def test_a_real_models_samples_differ_and_follow_the_seed(lively):
    def is_even(reply):
        return float(len(reply) % 2 == 0)

    def counts(seed):
        options = {"reward": is_even, "samples": 8, "max_new_tokens": 3, "seed": seed}
        found = evaluate_models(sums(6), models=[lively], **options)
        return [row["replies"][Path(lively).name]["right_samples"] for row in found["replies"][3:]]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("support.lm.templates.Template.has_stopped", lambda *_: True)
        first, again, other = map(counts, (0, 0, 1))
    assert first == again != other
    assert any(0 < right < 8 for right in first)


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        ("rouge-l", "rouge-l has no pass mark"),
        (lambda reply: len(reply), "has no pass mark"),
        (lambda reply: 3 * reply.count("no"), "gave 3"),
    ],
)
def test_samples_are_refused_if_the_reward_does_not_pass_or_fail(scripted, reward, cause):
    with pytest.raises(UserError, match=cause):
        evaluate_models(sums(2), models=scripted(a=right_on()), reward=reward, samples=2)
    assert not Path("reports/results.json").exists()


# Rows


def test_each_stage_lists_the_rows_that_it_fixed_and_broke(scripted, capsys):
    models = scripted(a=right_on(0, 1), b=right_on(0, 2, 3, 4, 5), c=right_on(0, 2, 3, 4))
    found = evaluate_models(sums(7), models=models, reward=same_number)
    first, second = found["verdict"]
    assert prompts(found, first["fixed"]) == ["Q 2", "Q 3", "Q 4", "Q 5"]
    assert prompts(found, first["broke"]) == ["Q 1"]
    assert (second["fixed"], prompts(found, second["broke"])) == ([], ["Q 5"])
    shown = capsys.readouterr().out
    assert "From a to b: fixed 4 rows, broke 1" in shown
    assert "Broke > Q 5" in shown
    assert "pure function" not in shown


def test_a_wrong_reply_in_better_words_is_no_example_of_a_gain(scripted):
    models = scripted(a=lambda n: "Pass", b=lambda n: f"So {n} or 99")
    [stage] = evaluate_models(sums(4), models=models, reward=same_number)["verdict"]
    assert stage["gained"] == stage["lost"] == stage["fixed"] == []


def test_models_that_branch_from_one_are_each_compared_with_it(tiny, facts):
    for name, parent in (("sft", tiny), ("left", "sft"), ("right", "sft"), ("on", "left")):
        train_sft(facts, name, model=parent, max_steps=1, val_fraction=0, seed=len(name))
    found = evaluate_models(sums(2), models=["sft", "left", "right", "on"], max_new_tokens=1)
    stages = [(each["from"], each["to"]) for each in found["verdict"]]
    assert stages == [("sft", "left"), ("sft", "right"), ("left", "on")]


def test_every_scored_row_goes_to_a_file_and_only_its_answer_is_measured(scripted):
    models = scripted(a=right_on(), b=lambda n: f"Sö\u2028\n{n}")
    found = evaluate_models(sums(45), models=models, reward=same_number)
    rows = read_jsonl(Path("reports/scored_rows.jsonl"))
    assert [(row["prompt"], row["answer"], row["response"]) for row in rows] == [
        (f"Q {n}", str(n), f"So {n}") for n in range(45)
    ]
    assert rows[44]["replies"]["b"]["greedy"] == "Sö\u2028\n44"
    assert {(row["replies"]["a"]["right"], row["replies"]["b"]["right"]) for row in rows} == {
        (False, True)
    }
    sampled = [row for row in rows if row["replies"]["b"]["sampled"]]
    assert len(sampled) == found["detailed_rows"] == 0 and "kl" not in values(found, "b")


def test_every_row_is_checked_but_costly_metrics_stay_on_a_draw(scripted, monkeypatch):
    monkeypatch.setattr("support.evaluation.lineup.USUAL_ROWS", 42)
    options = {"jsonl_path": sums(50), "models": scripted(a=right_on(*range(10)))}
    found = evaluate_models(**options, reward=same_number, samples=2, all_metrics=True)
    assert {"perplexity", "general_perplexity", "kl"} <= values(found, "a").keys()
    assert (found["rows"], values(found, "a")["full_marks"]) == (50, 0.2)
    sampled = [row for row in found["replies"] if row["replies"]["a"]["right_samples"] is not None]
    assert (len(sampled), found["sampled_rows"], found["detailed_rows"]) == (42, 42, 42)
    assert evaluate_models(**options, reward=same_number, max_rows=45)["rows"] == 45
    assert evaluate_models(**options, reward="rouge-l")["rows"] == 42


# Can I ship it?


def mail(numbers, name):
    """Every tenth is spam. Only a part of a word tells which, so the nearest row cannot."""

    def row(n):
        word, label = ("meeting", "ham") if n % 10 else ("lottery", "spam")
        return {"question": f"{word}{n} {n}", "answer": label}

    return write_jsonl(Path(name), list(map(row, numbers)))


@pytest.fixture
def sorter(tiny, scripted):
    """The report on 100 new mails of a model that follows this script."""
    train_sft(mail(range(1, 41), "train.jsonl"), "sorter", model=tiny, max_steps=1, val_fraction=0)

    def report(script):
        models = scripted(base=lambda n: "Hm.", sorter=script)
        return evaluate_models(mail(range(100, 200), "test.jsonl"), models=models)

    return report


def test_a_model_that_always_gives_the_commonest_label_loses_to_a_classifier(sorter, capsys):
    pytest.importorskip("sklearn")
    found = sorter(lambda n: "ham")
    shares = {name: each["right"]["value"] for name, each in found["standing"]["baselines"].items()}
    assert shares == {"commonest": 0.9, "nearest_row": 0.9, "linear": 1}
    verdict = (
        "sorter is worse than a linear classifier: it gets 90.0% of 100 rows right, against "
        '100.0%. It never finds "spam".'
    )
    assert f"Can I ship sorter?\n{verdict}\n" in capsys.readouterr().out
    first = "Worse: Exact match, against a linear classifier, from 100% to 90%."
    assert found["verdict"][0]["sentences"][0] == first


def test_without_scikit_learn_the_other_baselines_still_stand(sorter, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    found = sorter(lambda n: "spam" if n in (100, 110, 120) else "ham")
    assert found["warnings"][0].endswith("pip install scikit-learn")
    assert found["standing"]["verdict"].startswith(
        'sorter is not clearly better than always answering "ham": it gets 93.0%'
    )
    assert found["verdict"][0]["table"][0]["reading"] == "not clearly better"
    found = sorter(lambda n: "ham" if n % 10 else "spam")
    assert found["standing"]["beats_baseline"]
    assert found["verdict"][0]["sentences"][0] == "Better: Exact match, from 0% to 100%."


def test_baselines_learn_from_the_rows_of_every_model(tiny):
    for name, numbers in (("few", range(4)), ("many", range(2, 30))):
        train_sft(mail(numbers, f"{name}.jsonl"), name, model=tiny, max_steps=1, val_fraction=0)
    settings = EvaluateSettings(models=["few", "many"], data=mail([99], "test.jsonl"))
    assert len({row.key for row in choose_lineup(settings, REWARDS).trained_on}) == 30


def test_each_class_gets_its_recall_and_every_wrong_row_is_listed(sorter):
    odd = {100: "ham", 110: ("ham", 0.9), 101: "spam", 102: ("eggs", 0.1), 103: (f"ham{CUT}", 0)}
    found = sorter(lambda n: odd.get(n, "ham" if n % 10 else "spam"))
    standing = found["standing"]
    recall = [(each["name"], each["right"], each["rows"]) for each in standing["parts"]]
    assert recall == [("spam", 8, 10), ("ham", 87, 90)]
    confusions = [tuple(each.values()) for each in standing["confusions"]]
    assert confusions == [("spam", "ham", 2), ("ham", "spam", 1)]
    wrong = [(found["replies"][w["place"]]["prompt"][-3:], w["fault"]) for w in standing["wrong"]]
    valid = [("110", None), ("100", None), ("101", None)]
    assert wrong == [*valid, ("102", "not a label"), ("103", "cut off")]


def test_each_json_field_gets_its_accuracy(scripted):
    replies = [
        '{"to": {"floor": 2.0}, "fragile": true}',
        '{"fragile": 1, "to": {"floor": 2}}',
        '{"fragile": true}',
        '{"fragile": true, "to": {"floor": 2}, "colour": "red"}',
        '{"fragile": false, "fragile": true, "to": {"floor": 2}}',
        "Fragile, to floor 2.",
    ]
    answer = {"fragile": True, "to": {"floor": 2}}
    rows = [{"question": f"Q {n}", "answer": answer} for n in range(6)]
    data, models = write_jsonl(Path("d.jsonl"), rows), scripted(a=replies.__getitem__)
    standing = evaluate_models(data, models=models)["standing"]
    fields = [(each["name"], each["right"], each["rows"]) for each in standing["parts"]]
    assert fields == [("fragile", 3, 6), ("to.floor", 3, 6)]
    confusions = [tuple(each.values()) for each in standing["confusions"]]
    assert confusions == [("fragile: true", "1", 1), ("to.floor: 2", "(nothing)", 1)]
    assert standing["faults"] == (
        "Wrong replies: 5. Invalid among them: 2 not a JSON object, 1 with an unknown key."
    )


@pytest.mark.parametrize(
    ("groups", "advice"),
    [  # each group is a confidence, and its numbers of right and wrong replies
        (
            [(0.9994, 30, 0), (0.8, 27, 3), (0.6, 20, 20)],
            "For 95% right, hand over replies whose confidence is below 0.8. That keeps 60% of "
            "the rows, of which 95.0% (86% to 98%) are right.",
        ),
        (
            [(0.99941, 90, 0), (0.9, 6, 4)],
            "For 99% right, hand over replies whose confidence is below 0.9994. That keeps 90%",
        ),
        ([(0.9, 19, 0), (0.5, 10, 10)], "No threshold on confidence is good enough"),
        ([(0.9, 25, 0), (0.5, 0, 275)], "No threshold on confidence is good enough"),
        ([(1.0, 50, 50)], "No threshold on confidence is good enough"),
        ([(0.9, 15, 1)], "It takes at least 20 prompts"),
        ([(0.2, 30, 0)], "At least 99% of these rows are right without any threshold"),
    ],
)
def test_the_threshold_is_the_lowest_that_keeps_enough_rows_right_enough(groups, advice):
    marks = [(sure, n < right) for sure, right, wrong in groups for n in range(right + wrong)]
    rows = [
        PromptRow(Record(f"Q {n}", ""), Reply([], "", True, sure), right=right)
        for n, (sure, right) in enumerate(marks)
    ]
    assert hand_over(rows)["advice"].startswith(advice)


def test_a_long_list_of_wrong_rows_comes_in_parts_and_its_labels_stay_text(scripted, page):
    labels = ["<img src=x>", "<b>$^$"]
    rows = [{"question": f"Q {n}", "answer": labels[n % 2]} for n in range(150)]
    models = scripted(a=lambda n: labels[1 - n % 2] if n else MARKUP)
    evaluate_models(write_jsonl(Path("d.jsonl"), rows), models=models)
    page.goto(Path("reports/report.html").resolve().as_uri())
    assert page.locator("img[src=x], b").count() == 0
    assert page.locator("#parts .text").all_inner_texts()[:2] == sorted(labels)
    shown = page.locator("#wrong tbody tr:visible")
    assert shown.count() == 100
    page.click("#wrong button")
    assert shown.count() == 150
    page.select_option("[name=form]", "invalid")
    assert shown.locator(".reply").all_inner_texts() == [MARKUP, labels[0]]


# What leads


@pytest.mark.parametrize(
    ("options", "leading"),
    [
        ({"reward": same_number, "samples": 4}, "full_marks pass@1 pass@4 stops"),
        ({"reward": same_number}, "full_marks stops length perplexity"),
        ({"reward": "exact-match", "samples": 1}, "exact_match pass@1 stops length"),
        ({"reward": "rouge-l"}, "reward perplexity stops loops general_perplexity length"),
        ({"reward": same_number, "habit": "x"}, "full_marks habit stops length perplexity"),
    ],
)
def test_the_report_leads_with_what_fits_the_job(scripted, capsys, options, leading):
    found = evaluate_models(sums(3), models=scripted(a=right_on(), b=right_on(1)), **options)
    assert found["leading"] == leading.split()
    assert "Repetition" not in capsys.readouterr().out
    above, _, below = Path("reports/report.html").read_text("utf-8").partition("The other metrics")
    assert "Repetition" not in above
    assert "Repetition" in below
    assert len(plot_comparison(found["models"], found["leading"]).axes) == len(leading.split())


def test_five_models_get_a_line_each_so_that_no_interval_is_broken(scripted, capsys):
    models = scripted(**{name: right_on(0) for name in ("sft", "more", "rejection", "dpo", "grpo")})
    evaluate_models(sums(2), models=models, reward=same_number, samples=2)
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    place = lines.index(["rejection", "50%", "50%", "50%", "100%"])
    assert " ".join(lines[place + 1]) == "(9% to 91%) " * 3 + "(34% to 100%)"


def test_the_verdict_names_another_metric_that_got_worse(scripted):
    models = scripted(a=right_on(), b=lambda n: "a b c d " * 3 + str(n))
    [stage] = evaluate_models(sums(12), models=models, reward=same_number)["verdict"]
    assert stage["sentences"][0] == "Better: Share with full marks, from 0% to 100%."
    assert stage["sentences"][-1].startswith("Worse elsewhere: Share that loops")


def test_the_parts_of_a_sum_are_shown_apart_and_the_answer_decides_what_is_right(scripted, capsys):
    models = scripted(a=lambda n: "no", b=right_on(0, 1, 2))
    found = evaluate_models(sums(4), models=models, reward=[same_number, (brief, 0.2)], samples=2)
    names = ("reward", "reward_same_number", "reward_brief", "full_marks", "pass@2")
    assert [values(found, "a")[name] for name in names] == pytest.approx([0.2, 0, 1, 0, 0])
    assert [values(found, "b")[name] for name in names] == [0.75, 0.75, 0, 0.75, 0.75]
    shown = capsys.readouterr().out
    assert "Reward part: brief" in shown
    assert "a 1, from same_number." in shown


def test_a_reward_that_turns_out_to_be_graded_marks_no_reply_as_right(scripted):
    def partly(reply, answer):
        return same_number(reply, answer) or 0.5

    found = evaluate_models(sums(3), models=scripted(a=right_on(), b=right_on(1)), reward=partly)
    assert (found["right_by"], found["leading"][0]) == ([], "reward")
    assert "full_marks" not in values(found, "b")
    assert prompts(found, found["verdict"][0]["gained"]) == ["Q 1"]


# Text stays text


@pytest.fixture
def marked_up(scripted):
    """A report with markup in a model's name, a reward's name, prompts, answers and replies."""
    text = f"{MARKUP} [red]\x1b[2J"
    rows = [{"question": f"{text} Q {n}", "answer": f"{text} {n}"} for n in range(4)]

    def reward(reply, answer):
        return float(reply == answer)

    reward.__name__ = "<i>$^$"
    scripts = {
        "a": lambda n: f"{text} {0}",
        "$^$ &amp; [b]": lambda n: f"{text} {n or 9}",
        "c": lambda n: f"{text} {n}",
    }
    data = write_jsonl(Path("d.jsonl"), rows)
    return lambda: evaluate_models(data, models=scripted(**scripts), reward=[reward, (brief, 0.1)])


@pytest.mark.untrimmed
def test_markup_stays_text_in_the_terminal_the_plot_and_the_page(marked_up, capsys):
    marked_up()  # as mathematics, "$^$" would fail to draw
    shown, page = capsys.readouterr().out, Path("reports/report.html").read_text("utf-8")
    assert "[red]\\x1b[2J Q 0" in shown
    assert "$^$ &amp; [b]" in shown
    assert "\x1b" not in shown + page
    assert (page.count("<script"), page.count("<img src=x"), page.count("<i>")) == (1, 0, 0)
    assert "&lt;i&gt;$^$" in page
    assert json.loads(Path("reports/results.json").read_bytes())["verdict"][0]["broke"] == [3]


def test_the_filter_picks_rows_by_stage_change_and_text(marked_up, page):
    def shown():
        rows = page.locator("#changes tbody tr:visible .prompt").all_inner_texts()
        assert page.inner_text("#changes output") == f"{len(rows)} of 5 rows"
        return [int(row[-1]) for row in rows]

    marked_up()
    page.goto(Path("reports/report.html").resolve().as_uri())
    assert shown() == [1, 2, 3, 0, 0]
    cells = page.locator("#changes tbody tr").first.locator(".text").all_inner_texts()
    assert cells == [f"{MARKUP} [red]\\x1b[2J {end}" for end in ("Q 1", 0, 1, 1)]
    page.select_option("[name=change]", "fixed")
    assert shown() == [1, 2, 3, 0]
    page.select_option("[name=stage]", "1")
    assert shown() == [1, 2, 3]
    page.fill("#changes input", "q 2")
    assert shown() == [2]
    assert page.title().startswith("What changed")
    page.set_viewport_size({"width": 360, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
