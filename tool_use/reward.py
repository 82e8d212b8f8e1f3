"""The reward of both tasks: --reward tool_use/reward.py:says_the_answer

It reads only the last reply, so it does not care how the model got there.
"""

import re

VALUE = re.compile(r"[A-Z]{2}-\d{4}|-?\d+(?:\.\d+)?")  # a number plate, or a number


def says_the_answer(reply: str, answer: str) -> float:
    """1 if the reply names the answer and no other value, so a list of guesses gets nothing."""
    return float(VALUE.findall(re.sub(r"(?<=\d),(?=\d{3})", "", reply)) == [answer])
