"""An episode is one sequence, in which the model's turns and the tool's results alternate."""

from itertools import groupby

import pytest
import torch
from conftest import adding, load, read_rows, save_tiny, tools_of, writing_just
from published_templates import published

from data_loader import make_batch, tokenize
from exercises.solutions import episode_labels
from rewards import REWARDS
from rollouts import rewards_of, roll_out
from support.reward.loading import load_reward
from support.rows.records import IGNORE, ask
from utils import Sampling, compute_token_log_probs

ROOM = Sampling(max_new_tokens=700)


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("tools"))
        return tools_of(max_turns=3)


def replayed(model, template, tools, chat):
    """A worked transcript's row, its tokens for SFT, and an episode that makes the same calls."""
    row = tools.added_to(read_rows({"messages": chat}).records[0])
    ids, labels = tokenize(row, template)
    start = len(template.encode_prompt(tools.opening(row.prompt)))
    with writing_just(labels[start:]):  # where the label is -100, the rollout must supply the id
        [episode] = roll_out(model, template, [row.prompt], ROOM, tools=tools)
    return row, (ids, labels), episode


def test_the_model_learns_its_calls_and_its_reply_but_no_result(tiny, tools):
    model, template = load(tiny)
    *_, episode = replayed(model, template, tools, adding(20, 22))
    learned = template.tokenizer.decode([label for label in episode.labels if label != IGNORE])
    assert learned == '<call>add {"a": 20, "b": 22}<|endoftext|>42<|endoftext|>'
    assert "<result>42" in template.tokenizer.decode(episode.ids)
    assert (episode.reply, episode.stops) == ("42", True)

    runs = groupby(zip(episode.ids, episode.labels, strict=True), lambda both: both[1] != IGNORE)
    stretches = [([token for token, _ in run], is_own) for is_own, run in runs]
    assert episode_labels(episode.prompt_ids, stretches) == list(episode.example.labels)


@pytest.mark.parametrize(
    "name", ["instruction", "chatml", "none", "smollm2", "qwen2_5", "qwen3", "llama3_2"]
)
def test_sft_on_a_transcript_and_a_rollout_write_the_same_tokens(name, tiny, tools):
    is_ours = name in ("instruction", "chatml", "none")
    folder = tiny if is_ours else save_tiny("own", tokenizer=published(name), n_positions=2048)
    model, template = load(folder, name if is_ours else "model")
    _, (ids, labels), episode = replayed(model, template, tools, adding(1, 2, 3))
    end = len(ids) - len(template.closing_ids)  # such as a line break after the last end token
    assert (list(episode.example.input_ids), list(episode.example.labels)) == (
        ids[:end],
        labels[:end],
    )
    assert [turn.text for turn in episode.turns if turn.role == "tool"] == ["3", "6"]


def test_training_sees_the_sampled_ids_though_their_text_would_give_others(tiny, tools):
    model, template = load(tiny)
    text = 'A compiler.\n<call>add {"a": 1, "b": 2}'
    letters = [token for letter in text for token in template.tokenizer.encode(letter)]
    assert letters != template.tokenizer.encode(text)
    with writing_just([*letters, *template.end_ids * 200]):
        [episode] = roll_out(model, template, [ask("?")], ROOM, tools=tools)
    assert episode.turns[1].text == "3" and episode.ids[: len(letters)] == letters


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "mamba"])
def test_sampling_and_training_give_the_same_log_probabilities_across_turns(kind, tools):
    """A random model ends a turn at one token in five, and each turn counts as a call."""
    model, template = load(save_tiny("model", kind, initializer_range=0.3))
    template.stop_ids = list(range(0, 400, 5))
    turn = ask("")[0]._replace(role="assistant")
    template.read_calls = lambda ids, _: (
        turn,
        [{"name": "add", "arguments": {"a": ids[0], "b": 1}}],
    )
    prompts, sampling = [ask("One?"), ask("And two?")] * 3, Sampling(temperature=1.0)
    sampled = [[] for _ in prompts]
    episodes = roll_out(model, template, prompts, sampling, 0, tools, log_probs=sampled)

    assert max(len(episode.turns) for episode in episodes) == 5
    for episode, own in zip(episodes, sampled, strict=True):
        batch = make_batch([episode.example])
        trained = compute_token_log_probs(model, **batch)[batch["labels"] != IGNORE]
        torch.testing.assert_close(trained, torch.tensor(episode.own(own)), atol=1e-4, rtol=0)


def test_the_cache_is_kept_so_no_token_is_read_twice(tiny, tools):
    model, template = load(tiny)
    read = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: read.append(ids[0].numel())
    )
    *_, episode = replayed(model, template, tools, adding(1, 2, 3))
    assert read[1:] == [1] * (len(episode.ids) - 1)  # after the prompt, and but for the last


def test_an_episode_that_runs_out_of_turns_ranks_as_one_that_was_cut_off(tiny, tools):
    model, template = load(tiny)
    row, _, in_time = replayed(model, template, tools, adding(1, 2, 3))
    *_, too_slow = replayed(model, template, tools, adding(1, 2, 2, 1))
    assert (in_time.stops, too_slow.stops, len(too_slow.turns)) == (True, False, 5)
    anything = load_reward(lambda reply: 1.0, REWARDS)
    assert rewards_of([in_time, too_slow], [row, row], anything, tools, is_group=True)[
        "reward"
    ] == [1, 0]
