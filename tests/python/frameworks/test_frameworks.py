"""MindSpore, JAX and the examples, each rank a process of its own under `gradbus run`."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest

from harness import ROOT, run

pytestmark = pytest.mark.usefixtures("daemon")
RANKS = ROOT / "tests/python/frameworks/ranks"
RELEASE = "052654d"  # The commit of the last release.
needs_compilers = pytest.mark.skipif(
    not (shutil.which("cc") and shutil.which("c++")), reason="needs the system's compilers"
)

# MindSpore's eager operators then run on the caller's thread. Its other threads would spin, which
# slows a long test and its neighbours. Each program also runs with those threads.
SYNCHRONOUS = ("env", "MS_DEV_HOST_BLOCKING_RUN=1")


def launch(ranks, *command):
    done = run("gradbus", "run", "-n", str(ranks), *command, cwd=os.environ["TMPDIR"])
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def final_loss(output):
    (loss,) = re.findall(r"^final loss (\S+)$", output, re.MULTILINE)
    return float(loss)


def compiled(source, folder, examples=ROOT / "examples"):
    compiler = ["cc", "-std=gnu99"] if source.endswith(".c") else ["c++", "-std=c++20"]
    flags = ["-Wall", "-Wextra", "-Werror", examples / source, "-lgradbus"]
    build = run(*compiler, *flags, "-o", folder / "train")
    assert build.returncode == 0, build.stderr
    return folder / "train"


@pytest.mark.timeout(600)
def test_pytorch_and_mindspore_train_to_the_losses_of_one_process():
    def losses(ranks, framework):
        prefix = SYNCHRONOUS if framework in ("graph", "jit") else ()
        output = launch(ranks, *prefix, sys.executable, RANKS / "small_model.py", framework)
        return json.loads(re.search(r"^losses (.*)", output, re.MULTILINE)[1])

    expected = losses(1, "alone")
    assert expected[3] < 0.6 * expected[0]
    for framework in ("torch", "pynative", "graph"):
        assert losses(4, framework) == pytest.approx(expected, rel=1e-5), framework
    assert losses(4, "jit") == pytest.approx(expected[:12], rel=1e-5)


def test_mindspore():
    assert launch(2, sys.executable, RANKS / "mindspore_checks.py").count("checked") == 2


@pytest.mark.parametrize(
    ("ranks", "chosen", "prefix"),
    [(2, "test", SYNCHRONOUS), (4, "test_every or (test_clipping and pynative)", ())],
    ids=["all", "asynchronous"],
)
def test_mindspores_tools_answer_as_in_one_process(ranks, chosen, prefix):
    options = (
        "-qx",
        "--noconftest",
        "-o",
        "cache_dir=" + os.environ["TMPDIR"],
        "--show-capture=no",
        "--tb=short",
        "-k",
        chosen,
    )
    launch(ranks, *prefix, sys.executable, "-m", "pytest", RANKS / "mindspore_tools.py", *options)


@pytest.mark.parametrize(("name", "ranks"), [("checks", 3), ("transformations", 3), ("devices", 2)])
def test_jax(name, ranks):
    assert launch(ranks, sys.executable, RANKS / f"jax_{name}.py").count("checked") == ranks


@needs_compilers
@pytest.mark.parametrize("source", ["train.c", "train.cc"])
def test_a_compiled_example_learns(source, folder):
    assert final_loss(launch(4, compiled(source, folder))) < 0.001


@pytest.mark.parametrize("framework", ["torch", "mindspore", "jax"])
def test_a_python_example_learns(framework):
    # Their losses begin above 5.
    assert final_loss(launch(2, sys.executable, ROOT / f"examples/train_{framework}.py")) < 0.2


def released(example, folder):
    """Writes an example of the last release into `folder`, as git has it."""
    if not shutil.which("git") or run("git", "-C", ROOT, "cat-file", "-e", RELEASE).returncode:
        pytest.skip(f"NOT CHECKED that released examples run: git lacks commit {RELEASE} here")
    shown = run("git", "-C", ROOT, "show", f"{RELEASE}:examples/{example}")
    assert shown.returncode == 0, shown.stderr
    (folder / example).write_text(shown.stdout)
    return folder / example


@needs_compilers
def test_the_last_releases_compiled_examples_build_and_run(folder):
    def build(source):
        return compiled(source, folder, released(source, folder).parent)

    assert sorted(run(build("all_reduce.c")).stdout.splitlines()) == [
        f"rank {rank}: average 1.5, sum of squares 2250" for rank in range(2)
    ]
    for source in ("train.c", "train.cc"):
        assert final_loss(launch(4, build(source))) < 0.001, source


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_last_releases_python_example_learns(framework, folder):
    assert final_loss(launch(2, sys.executable, released(f"train_{framework}.py", folder))) < 0.2


@needs_compilers
def test_one_group_holds_a_pytorch_rank_a_jax_rank_and_a_cpp_rank(folder):
    (folder / "rank.py").write_text("""
import gradbus, torch
group, truth = gradbus.world(), torch.arange(10.0)
own, weights = torch.zeros(10)[group.chunk(10)], torch.empty(10, requires_grad=True)
for _ in range(100):
    group.all_gather(own, weights.detach()).wait()
    loss = (torch.randn(16, 10) @ (weights - truth)).square().mean()
    step = torch.empty_like(own)
    group.reduce_scatter(torch.autograd.grad(loss, weights)[0], step, op="average").wait()
    own -= 0.1 * step
loss = loss.detach()
group.all_reduce(loss, op="average").wait()
assert torch.allclose(weights, truth, atol=1e-3)
print("final loss", loss.item())
""")
    commands = [
        [sys.executable, folder / "rank.py"],
        [sys.executable, ROOT / "examples/train_jax.py"],
        [compiled("train.cc", folder)],
    ]
    cases = "".join(
        f"{rank}) {shlex.join(map(str, each))};; " for rank, each in enumerate(commands)
    )
    assert final_loss(launch(3, "sh", "-c", f"case $GRADBUS_RANK in {cases}esac")) < 0.001
