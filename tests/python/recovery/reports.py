"""What the ranks of chaos.py print, and how their last step waits for its last fault."""

import hashlib
import os
import time
from array import array
from pathlib import Path

STEPS = int(os.environ["STEPS"])
DEADLINE = float(os.environ.get("DEADLINE", "2"))


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def start():
    say("started", os.environ["RANK"], os.getpid())


def finish_step(group, number):
    while True:
        held = array("B", [number == STEPS - 1 and not Path(os.environ["RELEASE"]).exists()])
        group.all_reduce(held, op="max").wait()
        if group.rank == 0:
            say("finished", number)
        if not held[0]:
            return
        time.sleep(0.05)


def result(arrays):
    digest = hashlib.sha256()
    for each in arrays:
        digest.update(each.tobytes())
    say("result", os.environ["RANK"], digest.hexdigest())
