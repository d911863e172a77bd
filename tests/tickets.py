"""A small table of labels."""

import random

CUES = {"parcel_late": "where is my box", "parcel_lost": "nothing ever came", "退款": "我 要 还 钱"}
TEMPLATES = {"prompt_template": "{message}", "reply_template": "{category}", "max_seq_len": 128}


def tickets(path, count, seed=0):
    chance = random.Random(seed)
    labels = [list(CUES)[number % 4 % 3] for number in range(count)]
    fillers = (" ".join(chance.choices(["hi", "please", "now", "thanks"], k=2)) for _ in labels)
    path.write_text("message,category\n" + "".join(f"{next(fillers)} {CUES[one]},{one}\n" for one in labels))
    return path
