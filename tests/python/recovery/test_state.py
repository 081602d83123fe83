"""What `gradbus.State` promises for any script, shown on NumPy under `gradbus run`."""

import json
import sys
import textwrap

import pytest

import gradbus
from harness import run

PRELUDE = """
import json, os, random, signal, sys
import numpy as np
import gradbus

group = gradbus.connect().join()
rank = group.rank
random.seed(rank)
np.random.seed(rank)

def first_time(name):
    try:
        open(f"{os.environ['TMPDIR']}/{name}", "x").close()
    except FileExistsError:
        return False
    return True

def die_once(victim, name="fault", number=signal.SIGKILL):
    if os.environ.get("GRADBUS_RECOVERY") and rank == victim and first_time(name):
        os.kill(os.getpid(), number)

def total(value):
    values = np.array([value], "float64")
    group.all_reduce(values).wait()
    return values[0]

def result(value):
    os.write(1, (json.dumps([rank, value]) + "\\n").encode())
"""


@pytest.fixture
def launch(daemon, folder):
    def launch(code, *flags, ranks=2):
        (folder / "script.py").write_text(PRELUDE + textwrap.dedent(code))
        command = [sys.executable, folder / "script.py"]
        return run("gradbus", "run", "-n", str(ranks), *flags, *command, timeout=60)

    return launch


def results_of(done):
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.fixture
def disturb(launch):
    """Asserts that the script's faults change no result, and returns the log."""

    def disturb(code, *, all_restart=False, ranks=2):
        expected = results_of(launch(code, ranks=ranks))
        done = launch(code, "--max-restarts", "4", ranks=ranks)
        assert results_of(done) == expected
        assert len(expected) == ranks
        assert "resuming at step" in done.stderr
        assert ("with all ranks started again" in done.stderr) == all_restart, done.stderr
        return done.stderr

    return disturb


@pytest.mark.parametrize("victim", [0, 2])
def test_a_spoiled_step_leaves_no_trace(disturb, victim):
    code = f"""
        class Counter:
            count = 0
            def state_dict(self): return {{"count": self.count}}
            def load_state_dict(self, saved): self.count = saved["count"]

        weights, strided, counter = np.zeros(3), np.zeros((4, 2))[:, 0], Counter()
        values, own = {{"losses": [], "moment": np.ones(2)}}, np.random.default_rng(rank)
        losses = values["losses"]
        for step in gradbus.State(weights, strided, counter, values, own).steps(6):
            with step as number:
                counter.count += 1
                weights += random.random() + np.random.rand() + own.random()
                values["moment"] = values["moment"] * 2 + number
                if step.number == 3:
                    die_once({victim})
                losses.append(total(weights[0]))
                strided += losses[-1]
        result([*weights, *strided, counter.count, *losses, *values["moment"]])
    """
    assert "resuming at step 3," in disturb(code, ranks=3)


@pytest.mark.parametrize(
    "data",
    [
        "np.random.permutation(4).tolist()",
        "(random.random() for _ in range(4))",
        "enumerate([5, 6, 7, 8])",
        "[np.full(2, each) for each in range(4)]",
    ],
)
def test_a_replacement_finds_its_place_in_the_epochs_and_the_data(disturb, data):
    disturb(f"""
        seen = []
        state = gradbus.State(seen)
        for epoch in state.epochs(3):
            offset = total(epoch)
            for step in state.steps({data}):
                with step as batch:
                    if isinstance(batch, np.ndarray):
                        batch += 1
                    if (epoch, step.index) == (1, 2):
                        die_once(1)
                    seen.append([step.number, offset, total(np.sum(batch) + random.random())])
            seen.append(total(epoch))
        result(seen)
    """)


def test_a_script_that_resumes_from_its_own_checkpoint_repeats_no_epoch(disturb):
    disturb("""
        seen, saved = [], f"{os.environ['TMPDIR']}/{os.environ.get('GRADBUS_RECOVERY')} {rank}"
        state = gradbus.State(seen)
        for epoch in state.epochs(range(int(os.path.exists(saved)), 4)):
            for step in state.steps(range(3 if os.path.exists(saved) and epoch == 0 else 0, 5)):
                with step as number:
                    if (epoch, number) == (1, 2):
                        die_once(1)
                    seen.append([epoch, total(number)])
            open(saved, "w").close()
        result(seen)
    """)


def test_objects_in_a_dictionary_and_in_a_batch_are_restored_where_they_are(disturb):
    disturb("""
        import collections, dataclasses

        @dataclasses.dataclass
        class Record:
            value: object

        own, recent, record = np.random.default_rng(rank), collections.deque(maxlen=2), Record(0)
        data = np.arange(4.0)
        values = {"own": own, "recent": recent, "record": record, "rate": 1.0, "data": data}
        state = gradbus.State(values)
        for epoch in state.epochs(3):
            rate = values["rate"] = values["rate"] / 2
            own.shuffle(data)
            for step in state.steps(Record(np.array(each)) for each in data):
                with step as batch:
                    batch.value *= rate
                    recent.append(own.random() + batch.value)
                    record.value += sum(recent)
                    if step.number == 10:
                        die_once(1)
                    record.value += total(record.value)
        result(record.value)
    """)


def test_a_break_after_a_spoiled_step_does_not_keep_its_result(disturb):
    code = """
        weights = np.zeros(1)
        for step in gradbus.State(weights).steps(9):
            with step:
                if step.number == 3:
                    die_once(1)
                weights += total(1)
            if step.number == 3:
                break
        result(weights[0])
    """
    disturb(code, all_restart=True)


def test_a_rank_that_freezes_between_steps_misses_the_timeout_that_was_set_later(disturb):
    disturb("""
        sums = []
        group.set_timeout(1)
        for step in gradbus.State(sums).steps(4):
            with step as number:
                sums.append(total(number))
                if number == 2:
                    die_once(1, number=signal.SIGSTOP)
        result(sums)
    """)


def test_a_failure_that_the_script_swallows_is_not_committed(disturb):
    disturb("""
        sums = []
        for step in gradbus.State(sums).steps(4):
            with step as number:
                if number == 2:
                    die_once(1)
                try:
                    sums.append(total(number))
                except RuntimeError:
                    sums.append(None)
        result(sums)
    """)


def test_the_start_up_is_replayed_for_a_replacement(disturb):
    disturb("""
        seed = np.array([7 + rank])
        group.broadcast(seed).wait()
        side = gradbus.connect().join(name="side")
        side.barrier().wait()
        base, sums = total(rank + 1) + seed[0], []
        for step in gradbus.State(sums).steps(4):
            with step as number:
                if number > 0:
                    die_once(number % 2, number)
                side.barrier().wait()
                sums.append(total(base * number))
        result(sums)
    """)


@pytest.mark.parametrize(
    ("top", "within", "after"),
    [
        ("total(os.getpid())", "die_once(1)", ""),
        (
            "[total(1) for _ in range(os.path.exists(os.environ['TMPDIR'] + '/fault'))]",
            "die_once(1)",
            "",
        ),
        ("group.all_reduce(np.ones(9 << 20)).wait()", "die_once(1)", ""),
        ("", "", "die_once(1); total(1)"),
    ],
    ids=["other data", "other operations", "too much data", "outside a step"],
)
def test_all_ranks_restart_from_the_snapshot_if_the_survivors_cannot_go_on(
    disturb, top, within, after
):
    code = f"""
        {top}
        sums = []
        state = gradbus.State(sums)
        for epoch in state.epochs(3):
            for step in state.steps(2):
                with step as number:
                    if epoch == 1:
                        {within or "pass"}
                    sums.append(total(number + random.random()))
            if epoch == 1:
                {after or "pass"}
        result(sums)
    """
    disturb(code, all_restart=True)


def test_jax(disturb):
    disturb("""
        import jax, jax.numpy as jnp, gradbus.jax

        @jax.jit
        def update(weights, key):
            key, own = jax.random.split(key)
            noise = gradbus.jax.all_reduce(jax.random.normal(own, (3,)), group=group)
            return {"weights": 0.5 * weights + noise, "key": key}

        values = {"weights": jnp.zeros(3), "key": jax.random.key(rank)}
        state = gradbus.State(values)
        for epoch in state.epochs(2):
            for step in state.steps(3):
                with step:
                    if step.number == 4:
                        die_once(0)
                    values.update(update(**values))
        result(values["weights"].tolist())
    """)


def test_mindspore_under_hsdp(disturb):
    disturb("""
        import mindspore as ms, gradbus.mindspore

        ms.set_seed(rank)
        net = ms.nn.SequentialCell(ms.nn.Dense(4, 6), ms.nn.ReLU(), ms.nn.Dense(6, 2))
        gradbus.mindspore.hsdp(net, threshold=0, optimizer_level="level3")
        optimizer = ms.nn.Adam(net.trainable_params(), 0.1)
        gradients_of = ms.grad(lambda x: net(x).square().mean(), None, optimizer.parameters)
        for step in gradbus.State(net, optimizer).steps(5):
            with step as number:
                optimizer(gradients_of(ms.Tensor(np.random.rand(3, 4), ms.float32)))
                if number == 3:
                    die_once(1)
                total(1)
        result([each.asnumpy().tolist() for each in net.get_parameters()])
    """)


def test_the_job_goes_on_smaller(launch):
    code = """
        sums = []
        for step in gradbus.State(sums).steps(4):
            with step as number:
                if number == 2:
                    die_once(1)
                sums.append(total(rank + 1))
        result(sums)
    """
    expected = [6, 6, 4, 4]
    assert results_of(launch(code, "--min-ranks", "2", ranks=3)) == {0: expected, 2: expected}


@pytest.mark.parametrize(
    ("bug", "message"),
    [
        ("np.ones(2) + np.ones(2 + rank)", "could not be broadcast"),
        ("1 / 0", "ZeroDivisionError"),
        ("group.all_reduce(np.ones(1 + rank)).wait()", "MismatchError"),
        ("group.abort('bad batch') if rank else total(1)", "bad batch"),
    ],
)
def test_the_scripts_own_errors_end_the_job(launch, bug, message):
    code = f"""
        for step in gradbus.State().steps(4):
            with step as number:
                if number == 2:
                    {bug}
                total(1)
    """
    done = launch(code, "--max-restarts", "2")
    assert done.returncode == 1
    assert message in done.stderr


def test_a_later_script_of_the_same_launch_starts_afresh(launch, folder):
    code = """
        seen = []
        for step in gradbus.State(seen).steps(2):
            with step:
                seen.append(sys.argv[1])
        result(seen)
    """
    done = launch(code, "--max-restarts", "1", "sh", "-c", '"$0" "$1" a && "$0" "$1" b')
    assert results_of(done) == {0: ["b", "b"], 1: ["b", "b"]}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("for _, step in enumerate(gradbus.State().steps(2)): pass", "step.number"),
        ("for _, step in zip(range(2), gradbus.State().steps(2)): pass", "zip()"),
        ("list(gradbus.State().steps(2))", "with step as batch"),
        ("state = gradbus.State(); state.steps(1); state.steps(1)", "state.epochs"),
        ("list(gradbus.State().steps(0)); list(gradbus.State().steps(0))", "another State"),
        ("list(gradbus.State({'f': lambda: 0}).steps(1))", "cannot be pickled"),
    ],
)
def test_a_loop_that_could_not_recover_is_refused(launch, code, message):
    done = launch(code, "--max-restarts", "1", ranks=1)
    assert done.returncode == 1
    assert message in done.stderr


def test_what_cannot_be_restored_in_place_is_refused_at_once():
    with pytest.raises(gradbus.InvalidArgumentError, match="epoch is of type int"):
        gradbus.State(epoch=3)
