"""The recipes of docs/recipes.md give Gloo's losses and weights. Sums of two terms are exact."""

import json
import os
import sys
from pathlib import Path

import pytest

from harness import run

HERE = Path(__file__).parent


def environment(*, with_layer):
    paths = [os.environ["PYTHONPATH"], str(HERE.parent)]
    paths += [os.environ["GRADBUS_TEST_TRAINERS"]] * with_layer
    # The layer is compiled as it is imported, which must happen only once.
    return os.environ | {
        "PYTHONPATH": ":".join(paths),
        "PYTHONDONTWRITEBYTECODE": "",
        "HF_HUB_OFFLINE": "1",
    }


def check_runs(folder, library, backends):
    ranks = [json.loads((folder / f"{library}-{rank}.json").read_text()) for rank in range(2)]
    for runs in ranks:
        assert [each.pop("backend") for each in runs] == backends
        assert len(set(runs[0]["losses"])) >= 4
        assert runs == [runs[0]] * len(runs)
    assert ranks[0][0]["weights"] == ranks[1][0]["weights"]


@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning", "deepspeed"])
def test_by_name_and_redirected(library, daemon, folder):
    launch = ["gradbus", "run", "-n", "2", "--no-redirect", sys.executable]
    variables = environment(with_layer=library == "deepspeed") | {"HOME": str(folder)}
    done = run(*launch, HERE / "train_with_library.py", library, cwd=folder, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    check_runs(folder, library, ["gloo", "gradbus", "gradbus"])


def test_ray_train(daemon, folder):
    # Ray asks cloud providers' addresses where it runs, so it gets a network with only loopback.
    # Its processes end with their namespace.
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc"]
    sandbox += ["--die-with-parent"]
    if run(*sandbox, "true").returncode != 0:
        pytest.skip("cannot make namespaces")
    variables = environment(with_layer=True) | {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0"}
    variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # It then listens on loopback.
    done = run(*sandbox, sys.executable, HERE / "train_with_ray.py", cwd=folder, env=variables)
    assert done.returncode == 0, done.stdout + done.stderr
    check_runs(folder, "ray", ["gloo", "gradbus"])
