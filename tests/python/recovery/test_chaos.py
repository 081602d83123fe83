"""Random kills and freezes of ranks and daemons do not change a bit of the result."""

import pytest

from chaos import compare


@pytest.fixture(autouse=True)
def _prompt_deadlines(monkeypatch):
    monkeypatch.setenv("DEADLINE", "1")


def test_plain_arrays(no_daemon):
    compare(no_daemon, 3, ["train_arrays.py", "host"], 12, freezes=0.2)


def test_the_simulated_gpu(no_daemon, simulation):
    compare(no_daemon, 2, ["train_arrays.py", "gpu"], 8, freezes=0.2)


def test_a_sharded_model(no_daemon, monkeypatch):
    monkeypatch.setenv("DEADLINE", "20")
    compare(no_daemon, 2, ["train_model.py", "sharded", "small"], 3, freezes=0, spares=1)
