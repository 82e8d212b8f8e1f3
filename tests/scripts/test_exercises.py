"""The checker passes right answers, fails blanks, and recognises the usual mistakes."""

import ast
import doctest
import inspect
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import TopPLogitsWarper

import distill_train
import dpo_train
import grpo_train
import rejection_train
import reward_train
from data_loader import collate_fn, make_example, reply_example
from evaluate import compute_perplexity
from exercises import check, solutions
from exercises.cases import CASES
from exercises.hints import HINTS, STEPS
from rewards import REWARDS
from rollouts import Group
from support.reward.loading import load_reward
from support.rows.reading import PROJECT
from support.rows.records import Record, ask
from utils import compute_token_log_probs, learning_rate_factor

HEADER = "import math\nimport torch\nimport torch.nn.functional as F\n"

# Right answers in another style than solutions.py. Most of them change their inputs in place.
ANSWERS = {
    "causal_attention": """
    q /= math.sqrt(q.size(3))
    scores = torch.einsum("bhid,bhjd->bhij", q, k)
    allowed = torch.ones_like(scores).tril()
    scores[allowed == 0] = float("-inf")
    return F.softmax(scores, dim=3) @ v""",
    "make_labels": """
    hidden = len(prompt)
    prompt += reply
    prompt.append(end_id)
    labels = [-100] * hidden + prompt[hidden:]
    return prompt[:-1], labels[1:]""",
    "pad_batch": """
    lengths = torch.tensor([len(ids) for ids, _ in rows])
    mask = torch.arange(lengths.max()) < lengths[:, None]
    for ids, labels in rows:
        while len(ids) < lengths.max():
            ids.append(pad_id); labels.append(-100)
    ids, labels = (torch.tensor(side) for side in zip(*rows))
    return dict(attention_mask=mask, labels=labels, input_ids=ids)""",
    "sequence_log_probs": """
    keep = labels >= 0
    labels[~keep] = 0
    table = F.log_softmax(logits, 2)
    picked = table.gather(2, labels.unsqueeze(2))[:, :, 0] * keep
    return picked.sum(1)""",
    "cosine_schedule": """
    if step < warmup:
        return (1 + step) / warmup
    x = torch.tensor((step - warmup) / (total - warmup))
    return 0.5 + 0.5 * torch.cos(math.pi * x)""",
    "dpo_loss": """
    policy_chosen -= policy_rejected
    gap = policy_chosen - (reference_chosen - reference_rejected)
    x = (beta * gap).double()
    return torch.logaddexp(0 * x, -x).mean()""",
    "top_p_filter": """
    values, order = logits.sort(descending=True)
    drop = (values.softmax(1).cumsum(1) > p).roll(1, 1)
    drop[:, 0] = False
    values[drop] = -torch.inf
    return logits.scatter_(1, order, values)""",
    "perplexity": """
    counts = torch.tensor([(y != -100).sum() for x, y in batches])
    means = torch.stack([-x.sum() for x, y in batches]) / counts
    return torch.exp((means * counts).sum() / counts.sum())""",
    "bradley_terry_loss": """
    chosen_rewards -= rejected_rewards
    x = chosen_rewards
    return torch.logaddexp(0 * x, -x).mean()""",
    "group_advantages": """
    std, mean = torch.std_mean(rewards, dim=-1, keepdim=True)
    rewards -= mean
    return rewards / (std + 1e-8)""",
    "bullet_reward": """
    lines = reply.strip().splitlines()
    seen = []
    for line in lines:
        item = line[1:].strip().casefold()
        if not (line + " ").startswith("- "): return 0
        if not item: return 0
        if item in seen: return 0
        seen.append(item)
    return len(seen) == 3""",
    "best_replies": """
    for group in groups:
        samples = list(group)
        group.sort(key=lambda s: (-s[1], -samples.count(s)))
    return [group[0][0] for group in groups if len({r for _, r in group}) > 1]""",
    "distillation_loss": """
    q, p = (F.log_softmax(x, 2) for x in (student_logits, teacher_logits))
    kl = F.kl_div(p, q, log_target=True, reduction="none").sum(2)
    keep = labels >= 0
    kl *= keep
    return kl.sum() / keep.sum()""",
    "episode_labels": """
    prompt[:] = [-100 for _ in prompt]
    for ids, own in stretches:
        prompt.extend(i if own else -100 for i in ids)
    return prompt""",
}

# Each is one edit to the answer above: (this text, becomes this, and the hint says this).
MISTAKES = {
    "causal_attention": [
        ("math.sqrt(q.size(3))", "1", "not scaled"),
        ("math.sqrt(q.size(3))", "q.size(3)", "its square root"),
        ("q.size(3)", "q.size(2)", "number of positions"),
        ("q, k)", "k, q)", "swapped"),
        (".tril()", "", "Every position sees the future"),
        ("tril()", "triu()", "wrong way round"),
        ("tril()", "tril(-1)", "Keep the diagonal"),
        ('scores[allowed == 0] = float("-inf")', "return scores.softmax(3).tril() @ v", "after"),
        ('float("-inf")', "0", "A score of 0"),
        ("dim=3", "dim=2", "over the queries"),
    ],
    "make_labels": [
        ("prompt.append(end_id)", "", "never learn to stop"),
        ("len(prompt)", "0", "prompt is learned"),
        ("len(prompt)", "len(prompt) + 1", "too many"),
        ("len(prompt)", "len(prompt) - 1", "too few"),
        ("prompt[:-1], labels[1:]", "prompt, labels", "Nothing is shifted"),
        ("labels[1:]", "labels[:-1]", "Nothing is shifted"),
        ("[:-1], labels[1:]", "[:-1][:-1], labels[1:][1:]", "Shift once"),
        ("labels[1:]", "labels[2:]", "Shift once"),
        ("labels[1:]", "labels[2:] + [-100]", "Shift once"),
        ("prompt[:-1]", "prompt", "only ever a label"),
        ("[:-1], labels[1:]", ", labels[1:] + [-100]", "only ever a label"),
    ],
    "pad_batch": [
        ("=mask", "=ids != pad_id", "hides real end tokens"),
        ("=labels", "=labels.masked_fill(labels == pad_id, -100)", "never learn to stop"),
        ("=mask", "=labels != -100", "hides the prompt"),
        ("=mask", "=~mask", "wrong way round"),
        ("append(-100)", "append(pad_id)", "learn to write padding"),
        ("append(-100)", "append(0)", "learn to write padding"),
        ("append(pad_id)", "append(0)", "Use pad_id"),
        (
            "ids.append(pad_id); labels.append(-100)",
            "ids.insert(0, pad_id); labels.insert(0, -100); mask = mask.sort().values",
            "on the left",
        ),
    ],
    "sequence_log_probs": [
        ("sum(1)", "sum(1) / keep.sum(1)", "That is a mean"),
        ("sum(1)", "mean(1)", "That is a mean"),
        ("return ", "return -", "flip the sign"),
        ("sum(1)", "sum()", "over the batch too"),
        ("keep = ", "logits, labels = logits[:, :-1], labels[:, 1:]; keep = ", "already shifted"),
        (" * keep", "", "IGNORE are counted"),
        ("F.log_softmax(logits, 2)", "logits", "Apply log_softmax"),
        ("log_softmax", "softmax", "Add up their logs"),
        ("logits, 2", "logits, 1", "runs over time"),
        ("F.log_softmax(logits, 2)", "torch.log(F.softmax(logits, 2))", "tiny probability"),
        ("labels[~keep] = 0", "", "not a place in the vocabulary"),
    ],
    "cosine_schedule": [
        ("(1 + step)", "step", "starts at 0"),
        ("step < warmup", "False", "no warm-up"),
        ("(step - warmup) / (total - warmup)", "step / total", "cosine starts at step 0"),
        ("(total - warmup)", "total", "too slow"),
        ("(total - warmup)", "(total - 1 - warmup)", "0 at the last step"),
        ("(step - warmup)", "(1 + step - warmup)", "one step ahead"),
        ("0.5 + 0.5 * torch.cos(math.pi * x)", "1 - x", "straight line"),
        ("0.5 + 0.5 * ", "", "from 1 to -1"),
        ("0.5 + 0.5 * torch.cos(", "torch.cos(0.5 * ", "quarter"),
        ("math.pi * ", "", "radians"),
        ("step < warmup", "step / warmup < 1", "a count is 0"),
    ],
    "dpo_loss": [
        (" - (reference_chosen - reference_rejected)", "", "reference is left out"),
        (" - (reference", " + (reference", "reference has the wrong sign"),
        ("-x", "x", "margin's sign"),
        ("return ", "return -", "loss's sign"),
        ("beta * ", "", "beta is left out"),
        ("torch.logaddexp(0 * x, -x)", "-beta * F.logsigmoid(gap)", "inside the sigmoid"),
        ("torch.logaddexp(0 * x, -x)", "-torch.sigmoid(x)", "log is missing"),
        (".mean()", ".sum()", "Take the mean"),
        (".mean()", "", "one loss for each pair"),
        (".double()", ".mean()", "average the margins"),
        ("torch.logaddexp(0 * x, -x)", "-torch.log(torch.sigmoid(beta * gap))", "overflows"),
        ("torch.logaddexp(0 * x, -x)", "torch.log(1 + torch.exp(-beta * gap))", "overflows"),
        ("torch.logaddexp(0 * x, -x)", "-torch.log(torch.sigmoid(x) + 1e-8)", "caps the loss"),
    ],
    "top_p_filter": [
        (".roll(1, 1)", "", "crosses p"),
        ("drop[:, 0] = False", "drop = values.softmax(1).cumsum(1) > p", "crosses p"),
        ("logits.scatter_(1, order, values)", "values", "result is still sorted"),
        ("scatter_(1, order, values)", "masked_fill(drop, -torch.inf)", "mask is in sorted order"),
        ("logits.scatter_(1, order, values)", "values.gather(1, order)", "a second time"),
        ("descending=True", "", "least likely"),
        (
            "logits.sort(descending=True)",
            "logits.clone(), logits.argsort().sort()[0]",
            "Sort first",
        ),
        (".softmax(1)", "", "add up logits"),
        ("-torch.inf", "0", "A logit of 0"),
        ("values[drop] = -torch.inf", "values = values.softmax(1) * ~drop", "are probabilities"),
    ],
    "perplexity": [
        ("return", "return means.exp().mean() #", "mean of the batches' perplexities"),
        ("exp((means * counts).sum()", "sum(means.exp() * counts", "take exp last"),
        ("(means * counts).sum() / counts.sum()", "means.mean()", "Every batch counts the same"),
        ("(y != -100).sum()", "y.numel()", "every position"),
        ("(y != -100).sum()", "len(y)", "number of rows"),
        ("y != -100", "x != 0", "Count from the labels"),
        ("torch.exp", "", "mean loss"),
        ("-x.sum()", "x.sum()", "never below 1"),
        ("torch.exp", "2 ** ", "natural logs"),
    ],
    "bradley_terry_loss": [
        ("chosen_rewards -= rejected_rewards", "", "rejected reward is left out"),
        (
            "chosen_rewards -= rejected_rewards",
            "return -(F.logsigmoid(chosen_rewards) + F.logsigmoid(-rejected_rewards)).mean()",
            "each reward by itself",
        ),
        ("torch.logaddexp(0 * x, -x)", "-x", "minus the margin"),
        ("-x", "x", "margin's sign"),
        ("return ", "return -", "loss's sign"),
        ("torch.logaddexp(0 * x, -x)", "-torch.sigmoid(x)", "log is missing"),
        (".mean()", ".sum()", "Take the mean"),
        (".mean()", "", "one loss for each pair"),
        ("x = chosen_rewards", "x = chosen_rewards.mean()", "average the margins"),
        ("torch.logaddexp(0 * x, -x)", "-torch.log(torch.sigmoid(x))", "overflows"),
        ("torch.logaddexp(0 * x, -x)", "-torch.log(torch.sigmoid(x) + 1e-8)", "caps the loss"),
    ],
    "group_advantages": [
        ("rewards -= mean", "", "no baseline"),
        (" / (std + 1e-8)", "", "scale still matters"),
        ("return ", "return -", "teach the worst reply"),
        (", dim=-1, keepdim=True", "", "easy prompts"),
        ("rewards -= mean", "std = rewards.std(); rewards -= mean", "one for each row"),
        ("dim=-1", "dim=0", "different prompts"),
        ("std_mean", "var_mean", "its square root"),
        ("dim=-1", "dim=-1, correction=0", "size - 1"),
        (" + 1e-8", "", "0 / 0"),
        (", keepdim=True", "", "keepdim=True"),
    ],
    "bullet_reward": [
        ("len(seen) == 3", "0.0", "nothing to learn"),
        ("len(seen) == 3", "True", "silence"),
        ("if not item: return 0", "", "empty bullet"),
        ("if item in seen: return 0", "", "repeating an item"),
        (".casefold()", "", "in disguise"),
        ("item in seen", "[x.lower() for x in lines].count(line.lower()) > 1", "in disguise"),
        ("len(seen) == 3", "0 < len(seen) <= 3", "stopping early"),
        ("== 3", ">= 3", "runs on"),
        ("if item in seen: return 0", "if item in seen: continue", "runs on"),
        ('"- "): return 0', '"- "): continue', "extra lines"),
        ('startswith("- ")', 'startswith("-")', "not bullets"),
        ('not (line + " ").startswith("- ")', '"- " not in line', "not bullets"),
        ("reply.strip()", "reply", "Strip the reply"),
    ],
    "best_replies": [
        ("-s[1]", "s[1]", "worst reply"),
        ("-s[1], -samples.count(s)", "-samples.count(s), -s[1]", "majority vote"),
        (", -samples.count(s)", "", "Count them"),
        ("samples = ", "group.reverse(); samples = ", "keep the first"),
        ("> 1", "> 0", "Skip that group"),
        ("len({r for _, r in group}) > 1", "group[0][1] > 0", "compare rewards with 0"),
    ],
    "distillation_loss": [
        ("(p, q,", "(q, p,", "forward KL"),
        ("return ", "return -", "never below 0"),
        ("keep = ", "kl = -(q.exp() * p).sum(2); keep = ", "log q is missing"),
        ("keep = ", "kl = (q.exp() * (student_logits - teacher_logits)).sum(2); keep = ", "both"),
        ("x, 2", "x, 1", "runs over time"),
        (".sum(2)", ".mean(2)", "average over the vocabulary"),
        (" / keep.sum()", "", "Take the mean"),
        (">= 0", ">= -100", "IGNORE are counted"),
        ("keep.sum()", "keep.numel()", "every position"),
        ("kl.sum() / keep.sum()", "(kl.sum(1) / keep.sum(1)).mean()", "Every row counts"),
        ("F.log_softmax(x, 2)", "x.softmax(2).log()", "tiny probability"),
    ],
    "episode_labels": [
        ("if own", "if True", "make up the tool's results"),
        ("if own", "if not own", "wrong way round"),
        ("if own", "if own and ids is stretches[-1][0]", "calls are not learned"),
        ("if own", "if all(i not in x for x, mine in stretches if not mine)", "not by id"),
        ("for i in ids", "for i in ids if own", "each needs a label"),
        ("[-100 for _ in prompt]", "prompt", "prompt is learned"),
        ("[-100 for _ in prompt]", "[]", "prompt has no labels"),
        ("return prompt", "return prompt[1:]", "shifts the labels later"),
    ],
}


def source_of(name, body):
    """A file whose `def` is on line 4."""
    parameters = ", ".join(inspect.signature(getattr(solutions, name)).parameters)
    return f"{HEADER}def {name}({parameters}):{body}\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the checker on a blanks.py with this text. Gives the exit code and the output."""

    def run(source, *arguments):
        monkeypatch.setattr(check, "BLANKS", tmp_path / "blanks.py")
        check.BLANKS.write_text(source, encoding="utf-8")
        code, output = check.main(arguments), capsys.readouterr().out
        assert output.isascii()
        return code, " ".join(output.split())

    return run


@pytest.fixture
def blanks():
    """The real blanks.py and its functions. Parsed, as a reader's may not import."""
    try:
        tree = ast.parse(check.BLANKS.read_bytes())
    except SyntaxError:
        reader_has_started()
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if CASES.keys() - functions.keys():
        reader_has_started()
    return tree, functions


def reader_has_started():
    if os.environ.get("CI"):
        pytest.fail("The published blanks.py must hold no answers.")
    pytest.skip("blanks.py has been filled in")


# Verdicts


def test_the_solutions_pass_from_any_folder():
    command = [sys.executable, PROJECT / "exercises" / "check.py", "--solutions"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "14 of 14 right in solutions.py" in done.stdout


@pytest.mark.parametrize("name", CASES)
def test_each_blank_fails_as_not_started(name, blanks, run):
    tree, functions = blanks
    if [ast.unparse(line) for line in functions[name].body[1:]] != ["raise NotImplementedError"]:
        reader_has_started()
    assert run(ast.unparse(tree), name) == (1, f"{name} not started 0 of 1 right in blanks.py.")


@pytest.mark.parametrize("name", CASES)
def test_a_right_answer_in_another_style_passes_and_spoils_no_input(name, run):
    for _ in range(2):
        code, output = run(source_of(name, ANSWERS[name]), name)
        assert (code, output) == (0, f"{name} right 1 of 1 right in blanks.py.")


def test_one_unfinished_exercise_fails_the_whole_check_but_not_the_others(run):
    bodies = {**ANSWERS, "pad_batch": " raise NotImplementedError"}
    source = "".join(source_of(name, body) for name, body in bodies.items())
    code, output = run(source)
    assert code == 1 and "13 of 14 right" in output
    assert run(source, "dpo_loss", "perplexity")[0] == 0


def test_an_exercise_that_the_file_lacks_is_wrong(run):
    *others, _ = (source_of(name, body) for name, body in ANSWERS.items())
    code, output = run("".join(others))
    assert code == 1 and "13 of 14 right" in output and "has no function episode_labels" in output


def test_an_unknown_name_gets_the_list_of_exercises(capsys):
    with pytest.raises(SystemExit, match="2"):
        check.main(["dpo"])
    assert ", ".join(CASES) in capsys.readouterr().err


# Hints


@pytest.mark.parametrize("name", CASES)
def test_each_usual_mistake_gets_its_hint_and_every_hint_is_reached(name, run):
    hints = []
    for right, wrong, words in MISTAKES[name]:
        code, output = run(source_of(name, ANSWERS[name].replace(right, wrong)), name)
        hints.append(output.partition(" hint ")[2])
        assert code == 1 and words in hints[-1], f"{right!r} -> {wrong!r}: {output}"
    assert [hint for hint in HINTS[name].values() if hint not in " ".join(hints)] == []


@pytest.mark.parametrize(
    ("test", "reply", "hack"),
    [
        ("all(line.startswith('- ') for line in reply.splitlines())", "", "silence"),
        ("reply.count('- ') == 3", "- \n- \n- ", "an empty bullet"),
        ("len(reply.split()) == 6", "- red\n- red\n- red", "repeating an item"),
    ],
)
def test_a_reward_with_many_holes_is_told_of_the_hack_that_is_shown(test, reply, hack, run):
    _, output = run(source_of("bullet_reward", f" return {test}"), "bullet_reward")
    assert f"reply = {reply!r}" in output and f"Hacked by {hack}" in output


def test_an_unusual_mistake_gets_the_steps_and_no_guess(run):
    _, output = run(source_of("cosine_schedule", " return 0.123"), "cosine_schedule")
    assert "input step = 1 warmup = 4 total = 14 expected 0.5 got 0.123" in output
    assert STEPS["cosine_schedule"] in output


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("dpo_loss", "\n x = 1\n return margin", "line 6: NameError"),
        ("dpo_loss", "\n return F.linear(policy_chosen, torch.ones(3, 3))", "line 5: RuntimeError"),
        ("dpo_loss", "\n x = 1\n return (x", "line 6: SyntaxError"),
        ("dpo_loss", "\n x = 1\n  return x", "line 6: IndentationError"),
        ("dpo_loss", " pass\nimport torhc", "line 5: ModuleNotFoundError"),
        ("dpo_loss", "\n raise SystemExit(0)", "line 5: SystemExit"),
        ("dpo_loss", "\n raise ValueError('\u03b2')", "line 5: ValueError: \\u03b2"),
        ("dpo_loss", " pass", "line 4: the result is None, not a tensor hint Is a `return`"),
        ("dpo_loss", " return 0.5", "line 4: the result is a float, not a tensor"),
        ("dpo_loss", " return torch.ones(3)", "line 4: the result has shape [3], not []"),
        ("dpo_loss", " return torch.tensor(math.nan)", "line 4: the result is NaN"),
        ("dpo_loss", " pass\ndel dpo_loss", "has no function dpo_loss"),
        ("perplexity", " return '2'", "line 4: the result is a str, not a number"),
        ("make_labels", " return prompt, reply, 1", "line 4: the result has length 3, not 2"),
        ("make_labels", " return torch.ones(5), 1", "a tensor of shape [5], not a list"),
        ("best_replies", " return [groups[0][1]]", "line 4: the result[0] is ('4', 1), not '4'"),
        ("pad_batch", " return rows", "line 4: the result is a list, not a dict"),
        ("pad_batch", " return {}", "line 4: the result has no 'input_ids'"),
        ("pad_batch", ANSWERS["pad_batch"].replace("=ids", "=ids * 1.0"), "not integers"),
    ],
)
def test_broken_code_gets_a_short_message_with_its_line(name, body, message, run):
    code, output = run(source_of(name, body), name)
    assert code == 1 and message in output and "check.py" not in output


def test_the_page_shows_what_the_checker_prints(run):
    page = (PROJECT / "docs" / "tutorial" / "exercises.md").read_text(encoding="utf-8")
    body, shown = (page.split(f"```{kind}\n")[1].split("```")[0] for kind in ("python", "text"))
    _, output = run(source_of("bullet_reward", "\n" + body), "bullet_reward")
    assert all(" ".join(line.split()) in output for line in shown.splitlines())


# The two files


@pytest.mark.parametrize("name", CASES)
def test_a_blank_has_its_solutions_signature_and_a_true_example(name, blanks):
    blank, solution = blanks[1][name], getattr(solutions, name)
    [solved] = ast.parse(inspect.getsource(solution)).body
    assert ast.unparse(blank.args) == ast.unparse(solved.args)
    assert ast.unparse(blank.returns) == ast.unparse(solved.returns)

    text, names = ast.get_docstring(blank), dict(vars(solutions))
    example = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


# The solutions, against code that owes them nothing


class LookupModel(torch.nn.Embedding):
    """The smallest causal model: a table of logits for each token."""

    device, config = torch.device("cpu"), SimpleNamespace(model_type="lookup")

    def forward(self, input_ids, **_):
        return SimpleNamespace(logits=super().forward(input_ids))


@pytest.fixture
def rows():
    torch.manual_seed(0)
    texts = [([1, 2, 3], [4]), ([5], [0, 6, 2, 2]), ([3, 7, 1], [5, 5]), ([4], [])]
    return [solutions.make_labels(prompt, reply, 7) for prompt, reply in texts]


def test_attention_is_pytorchs():
    q, k, v = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(solutions.causal_attention(q, k, v), expected)


def test_labels_and_padding_are_the_loaders(rows):
    ids, labels = make_example([3, 7, 1, 5, 5, 7], [-100, -100, -100, 5, 5, 7]).shifted()
    assert rows[2] == (ids.tolist(), labels.tolist())
    torch.testing.assert_close(solutions.pad_batch(rows, 7), collate_fn(rows, 7))


def test_log_probs_and_perplexity_are_the_projects(rows):
    model, batches = LookupModel(8, 8), [collate_fn(rows[:3], 7), collate_fn(rows[3:], 7)]
    scored = [(compute_token_log_probs(model, **batch), batch["labels"]) for batch in batches]
    ours = solutions.sequence_log_probs(model(**batches[0]).logits, batches[0]["labels"])
    torch.testing.assert_close(ours, scored[0][0].sum(dim=1))
    assert solutions.perplexity(scored) == pytest.approx(compute_perplexity(model, batches))


@pytest.mark.parametrize(("warmup", "total"), [(0, 7), (3, 20), (4, 4)])
def test_the_schedule_is_the_projects(warmup, total):
    for step in range(total):
        expected = learning_rate_factor(step, warmup, total, "cosine")
        assert solutions.cosine_schedule(step, warmup, total) == pytest.approx(expected)


def test_the_dpo_loss_is_the_projects_and_the_one_on_paper():
    logps = torch.randn(4, 6, generator=torch.Generator().manual_seed(0)) * 10
    torch.testing.assert_close(solutions.dpo_loss(*logps, 0.3), dpo_train.dpo_loss(*logps, 0.3)[0])
    logps = torch.tensor([[0.3], [0.1], [0.2], [0.2]]).log()  # the odds went from 1:1 to 3:1
    assert solutions.dpo_loss(*logps, 1.0).item() == pytest.approx(-math.log(3 / 4))


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9, 1.0])
def test_top_p_is_hugging_faces(p):
    logits = torch.randn(6, 50, generator=torch.Generator().manual_seed(0))
    assert torch.equal(solutions.top_p_filter(logits, p), TopPLogitsWarper(p)(None, logits))


def test_the_bradley_terry_loss_is_the_projects_and_the_one_on_paper():
    scores = torch.randn(2, 6, generator=torch.Generator().manual_seed(0)) * 10
    expected = reward_train.bradley_terry_loss(*scores)
    torch.testing.assert_close(solutions.bradley_terry_loss(*scores), expected)
    scores = torch.tensor([[4.0, 1.0], [1.0, 1.0]]).log()  # odds of 4:1 and 1:1
    assert solutions.bradley_terry_loss(*scores).item() == pytest.approx(-math.log(0.8 * 0.5) / 2)


def test_the_advantages_are_the_projects_and_those_on_paper():
    rewards = torch.rand(5, 8, generator=torch.Generator().manual_seed(0)) / 100
    expected = grpo_train.group_advantages(rewards)
    torch.testing.assert_close(solutions.group_advantages(rewards), expected)
    rewards = torch.tensor([[1.0, 0, 0, 0], [2, 2, 2, 2]])  # the first has mean 1/4 and std 1/2
    expected = torch.tensor([[0.75, -0.25, -0.25, -0.25], [0, 0, 0, 0]]) / 0.5001
    torch.testing.assert_close(solutions.group_advantages(rewards), expected)


def test_the_bullet_reward_loads_as_a_reward_and_pays_only_for_a_list(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # loading adds the file's folder
    reward = load_reward(f"{check.SOLUTIONS}:bullet_reward", REWARDS)
    lists = ["- a\n- b\n- c", "\n- a b\r\n- a\r\n- b \n"]
    hacks = ["", "- \n- \n- ", "- a\n- A\n- a ", "- a\n- b", "- a\n- b\n- c\nd", "a\nb\nc"]
    record = Record(ask("Name three letters."), "")
    assert reward.of_each(record, lists + hacks) == [1.0] * len(lists) + [0.0] * len(hacks)


def test_the_best_replies_are_the_projects():
    for (groups,) in CASES["best_replies"]:
        expected = []
        for texts, rewards in (zip(*group, strict=True) for group in groups):
            examples = [reply_example([0], list(text.encode())) for text in texts]
            group = Group(examples, rewards, "", texts, [], 0.0)
            if not group.is_equal:
                expected.append(texts[examples.index(rejection_train.best_example(group))])
        assert solutions.best_replies(groups) == expected


def test_the_distillation_loss_is_the_projects():
    logits = torch.randn(2, 1, 3, 8, generator=torch.Generator().manual_seed(0))
    expected = distill_train.reverse_kl(*logits[:, 0, 1:].log_softmax(dim=-1)).mean()
    found = solutions.distillation_loss(*logits, torch.tensor([[-100, 5, 0]]))
    torch.testing.assert_close(found, expected)
