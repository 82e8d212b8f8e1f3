"""What to tell the reader about each mistake that answers.py can reproduce."""

UNSHIFTED = "Nothing is shifted, so the model would learn to copy. A label is the NEXT token."
TWICE = "The labels are two tokens ahead of the inputs. Shift once."
END_READ = "The end token is only ever a label. Nothing follows it, so leave it out of input_ids."
PAD_LEARNED = "The model would learn to write padding. Pad the labels with IGNORE."
MEAN = "That is a mean. A reply's probability is a product over its tokens, so sum the logs."

# DPO's loss and the reward model's are both -log sigmoid(margin).
_MARGIN_LOSS = {
    "swapped": "The margin's sign is flipped, so this would teach the rejected reply.",
    "sign": "The loss's sign is flipped. log sigmoid is below 0, and the loss is minus that.",
    "no_log": "The log is missing. The loss is minus the log of the sigmoid.",
    "sum": "That is the sum over the pairs. Take the mean.",
    "per_pair": "That is one loss for each pair. Return their mean.",
    "mean_first": "You average the margins. Take each pair's loss first, then the mean.",
    "overflow": "Right on paper, but exp overflows at a large margin. Use F.logsigmoid.",
    "epsilon": "A small number inside the log caps the loss, so the worst pairs would get no "
    "gradient. Use F.logsigmoid.",
}

# Where several flaws explain the output equally well, the first wins.
HINTS = {
    "causal_attention": {
        "unscaled": "The scores are not scaled. Divide them by sqrt(head_dim).",
        "no_root": "You divide by head_dim. Divide by its square root.",
        "scaled_by_time": "You scale by the number of positions. head_dim is the last dimension.",
        "swapped": "q and k are swapped. Row i of the scores should belong to q[i].",
        "no_mask": "Every position sees the future. Hide the scores with j > i.",
        "sees_future": "The mask is the wrong way round: it hides the past and shows the future.",
        "not_itself": "A position must see itself, or the first sees nothing. Keep the diagonal.",
        "mask_after": "Masked after the softmax, the weights no longer add up to 1. Mask before.",
        "zero_scores": "A score of 0 still gets weight, as exp(0) is 1. Hide scores with -inf.",
        "wrong_dim": "The softmax runs over the queries. Take it over the keys: dim=-1.",
    },
    "make_labels": {
        "no_end": "The end token is missing, so the model would never learn to stop.",
        "prompt_learned": "The prompt is learned too. Its tokens should be IGNORE in the labels.",
        "mask_long": "One IGNORE too many: the prompt's last position predicts the reply's first.",
        "mask_short": "One IGNORE too few: the prompt's last token is among your labels.",
        "unshifted": UNSHIFTED,
        "unshifted_cut": UNSHIFTED,
        "shifted_twice": TWICE,
        "shifted_twice_uncut": TWICE,
        "shifted_twice_padded": TWICE,
        "end_read": END_READ,
        "end_read_padded": END_READ,
    },
    "pad_batch": {
        "mask_by_id": "Comparing with pad_id hides real end tokens too. Mask by each row's length.",
        "labels_by_id": "Real end tokens became IGNORE, so the model would never learn to stop. "
        "Find the padding by each row's length, not by pad_id.",
        "mask_by_label": "The mask hides the prompt, which the model must read but not learn.",
        "flipped": "The mask is the wrong way round: 1 is a real token and 0 is padding.",
        "pad_learned": PAD_LEARNED,
        "zero_learned": PAD_LEARNED,
        "zero_pad": "input_ids is padded with 0. Use pad_id.",
        "left": "The padding is on the left. Put it on the right.",
    },
    "sequence_log_probs": {
        "mean": MEAN,
        "mean_over_time": MEAN,
        "sign": "That is the loss. A log-probability is never above 0, so flip the sign.",
        "one_number": "You sum over the batch too. Sum over time only, for one number a row.",
        "shifted": "The labels come already shifted. Do not shift them again.",
        "unmasked": "Positions labelled IGNORE are counted. Set their terms to 0 before the sum.",
        "raw_logits": "Logits are not yet log-probabilities. Apply log_softmax first.",
        "no_log": "You add up probabilities. Add up their logs.",
        "wrong_dim": "The softmax runs over time. Take it over the vocabulary, the last dimension.",
        "underflow": "softmax rounds a tiny probability to 0, whose log is -inf. Use log_softmax.",
    },
    "cosine_schedule": {
        "from_zero": "Your warm-up starts at 0, which wastes a step. Step 0 gets 1/warmup.",
        "no_warmup": "There is no warm-up. While step < warmup, climb in a line.",
        "whole_run": "Your cosine starts at step 0. Measure progress from the end of the warm-up.",
        "long_decay": "Your decay is too slow. It lasts total - warmup steps, not total.",
        "ends_early": "You reach 0 at the last step, which wastes it. Reach 0 at step `total`.",
        "starts_early": "Your decay is one step ahead. At step `warmup` the share is still 1.",
        "linear": "That is a straight line down. Put the progress through a cosine.",
        "bare_cosine": "A cosine falls from 1 to -1. Move and scale it to fall from 1 to 0.",
        "quarter_wave": "That is a quarter of a wave. Use half of one, which flattens at the end.",
        "no_pi": "The cosine takes radians. Multiply the progress by pi.",
    },
    "dpo_loss": {
        "no_reference": "The reference is left out. A reward is the gain over the reference.",
        "reference_added": "The reference has the wrong sign. Subtract it in both rewards.",
        "no_beta": "beta is left out. It scales both rewards.",
        "beta_outside": "beta belongs inside the sigmoid: it scales the margin, not the loss.",
        **_MARGIN_LOSS,
    },
    "top_p_filter": {
        "crossing_dropped": "You drop the token that crosses p, so the rest fall short of it. "
        "Drop a token only if the likelier ones reach p without it.",
        "still_sorted": "The result is still sorted. Put the logits back in place with scatter.",
        "mask_still_sorted": "The mask is in sorted order and the logits are not. See scatter.",
        "sorted_twice": "gather applies the order a second time. scatter undoes it.",
        "ascending": "You start from the least likely token. Sort with descending=True.",
        "never_sorted": "You add up in vocabulary order. Sort first, likeliest token first.",
        "no_softmax": "You add up logits, but p is a probability. Apply softmax first.",
        "zeroed": "A logit of 0 can still be drawn, as exp(0) is 1. Drop tokens with -inf.",
        "probabilities": "Those are probabilities. Return the logits, with -inf where dropped.",
    },
    "perplexity": {
        "mean_of_perplexities": "That is the mean of the batches' perplexities. Add up losses and "
        "tokens over all the batches, and take exp once.",
        "weighted_perplexities": "The weights are right, but average the losses and take exp last.",
        "mean_of_means": "Every batch counts the same, however small. Weight each by its tokens.",
        "padding_counted": "You divide by every position. Count only labels that are not IGNORE.",
        "rows_counted": "You divide by the number of rows. Divide by that of learned tokens.",
        "nonzero_counted": "A learned token can have log-probability 0. Count from the labels.",
        "no_exp": "That is the mean loss. Perplexity is exp of it.",
        "sign": "Perplexity is never below 1. The loss is minus the log-probability.",
        "base_two": "These are natural logs, so use exp, not a power of 2.",
    },
    "bradley_terry_loss": {
        "no_rejected": "The rejected reward is left out. Only the margin between the two counts.",
        "one_by_one": "You judge each reward by itself. Take one sigmoid, of their difference.",
        "no_sigmoid": "That is minus the margin, which can fall for ever. Use F.logsigmoid.",
        **_MARGIN_LOSS,
    },
    "group_advantages": {
        "no_baseline": "There is no baseline. Subtract the group's mean before you divide.",
        "unscaled": "The reward's scale still matters. Divide by the group's standard deviation.",
        "sign": "The sign is flipped, so this would teach the worst reply. Subtract the mean.",
        "whole_batch": "You compare with the whole batch, which favours replies to easy prompts. "
        "Take the mean and the standard deviation of each row.",
        "batch_std": "You divide by the whole batch's standard deviation. Take one for each row.",
        "wrong_dim": "You compare replies to different prompts. A group is a row: dim=1.",
        "variance": "You divide by the variance. Divide by its square root.",
        "biased": "Your variance divides by size. Divide by size - 1, as torch.std does.",
        "no_epsilon": "Equal rewards give 0 / 0. Add 1e-4 to the standard deviation, then divide.",
    },
    "bullet_reward": {
        "never": "A right list gets 0, so there is nothing to learn from. It should get 1.",
        "silence": "Hacked by silence. Every line of an empty reply passes, so count the lines.",
        "empty": "Hacked by an empty bullet. Ask for more than space after each dash.",
        "repeated": "Hacked by repeating an item. Count the different items, with a set.",
        "disguised": "Hacked by one item in disguise. Strip and lower the items, then compare.",
        "too_few": "Hacked by stopping early. Ask for exactly three items.",
        "too_many": "Hacked by a list that runs on. Ask for exactly three lines.",
        "extra_lines": "Hacked by extra lines, where the policy could write anything. Count every "
        "line, not only the bullets.",
        "no_marker": 'Hacked by lines that are not bullets. Each must start with "- ".',
        "unstripped": "A right list gets 0 for the space around it. Strip the reply first.",
    },
    "best_replies": {
        "lowest": "That is the worst reply. Keep the one with the highest reward.",
        "vote": "That is a majority vote, and the majority may be wrong. The reward comes first.",
        "first": "Of the best replies, the commonest is the least likely a fluke. Count them.",
        "last": "Of replies that are equally good and equally common, keep the first.",
        "equal_kept": "Where all rewards are equal, no reply is the better one. Skip that group.",
        "above_zero": "You compare rewards with 0. Compare them with the rest of their group.",
    },
    "distillation_loss": {
        "forward": "That is forward KL, as F.kl_div(student, teacher) is. Reverse KL weights the "
        "log-ratio by the student's probabilities.",
        "sign": "KL is never below 0. The log-ratio is the student's log less the teacher's.",
        "cross_entropy": "log q is missing, so the student would put everything on the teacher's "
        "likeliest token. Weight log q - log p.",
        "raw_logits": "Logits are not yet log-probabilities. Apply log_softmax to both.",
        "wrong_dim": "The softmax runs over time. Take it over the vocabulary, the last dimension.",
        "mean_over_vocab": "You average over the vocabulary. Sum over it, then average the tokens.",
        "sum": "That is the sum over the tokens. Take the mean.",
        "unmasked": "Positions labelled IGNORE are counted. Leave them out of the mean.",
        "padding_counted": "You divide by every position. Count only labels that are not IGNORE.",
        "mean_of_rows": "Every row counts the same, however short. Take one mean over all tokens.",
        "underflow": "softmax rounds a tiny probability to 0, whose log is -inf. Use log_softmax.",
    },
    "episode_labels": {
        "tool_learned": "The model would learn to make up the tool's results. They get IGNORE.",
        "flipped": "The mask is the wrong way round: the model's stretches are the learned ones.",
        "last_only": "The calls are not learned, so the model would never learn to make one. "
        "Learn every stretch of the model's.",
        "by_id": "The model may repeat what the tool said. Mask by who wrote a token, not by id.",
        "tool_dropped": "The model reads the tool's ids, so each needs a label. Give them IGNORE.",
        "prompt_learned": "The prompt is learned too. Its tokens should be IGNORE in the labels.",
        "no_prompt": "The prompt has no labels. Start with an IGNORE for each of its tokens.",
        "shifted": "The loader shifts the labels later. Here, label i belongs to token i.",
    },
}

# For an output that no flaw explains.
STEPS = {
    "causal_attention": "Make scores of [batch, heads, time, time], scale them, set the future "
    "to -inf, take the softmax of each row, and multiply by v.",
    "make_labels": "Write out the whole sequence, and a copy with IGNORE for the prompt. Then "
    "cut one token from the end of the first and one from the start of the second.",
    "pad_batch": "Find the longest row. Fill the three tensors from each row's own length.",
    "sequence_log_probs": "Take log_softmax over the vocabulary, pick each label's entry, set "
    "the ignored ones to 0, and sum over time.",
    "cosine_schedule": "Treat step < warmup apart. After it, turn the step into a progress from "
    "0 to 1, and that into an angle from 0 to pi.",
    "dpo_loss": "Work out the two rewards, then the margin, then F.logsigmoid, then the mean.",
    "top_p_filter": "For each row: sort the probabilities, add up those before each token, drop "
    "it if they reach p, and undo the sort.",
    "perplexity": "Keep two totals over all the batches, loss and learned tokens. Divide once.",
    "bradley_terry_loss": "Work out each pair's margin, then F.logsigmoid, then minus the mean.",
    "group_advantages": "Take each row's mean and standard deviation, with keepdim=True so that "
    "both are [groups, 1]. Subtract the first, and divide by the second plus 1e-4.",
    "bullet_reward": "Strip the reply and split it into lines, of which there may be none. Collect "
    "the different items that are not blank. Return 1.0 for three of each, and otherwise 0.0.",
    "best_replies": "Skip a group whose lowest reward is its highest. From each other group, list "
    "the replies that have the highest, and take the first of the commonest.",
    "distillation_loss": "Take log_softmax of both over the vocabulary. Multiply the difference by "
    "the student's probabilities, sum over the vocabulary, and average the learned positions.",
    "episode_labels": "Start with an IGNORE for each token of the prompt. For each stretch, add "
    "its ids if it is the model's, and otherwise as many IGNOREs.",
}

# For an exception whose message holds these words.
ERRORS = {
    "-100 is out of bounds": "IGNORE is not a place in the vocabulary. Look up any valid id "
    "there, then set those terms to 0.",
    "division by zero": "Look at the input: a count is 0, and that case needs no division.",
}
