"""Scripts that were written for NCCL or Gloo, on gradbus with no edit."""

import json
import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from gradbus import InvalidArgumentError
from gradbus.torch._patches.redirect import redirect_if_asked
from harness import run, run_processes, status

SCRIPT = """
import json, os, pathlib, sys
from torch.distributed import init_process_group
import torch, torch.distributed as dist
imported = "gradbus" in sys.modules
init_process_group(sys.argv[1])
total = torch.tensor([1.0 + dist.get_rank()])
dist.all_reduce(total)
seen = [imported, dist.get_backend(), dist.group.WORLD.name(), total.item()]
pathlib.Path(f"seen{dist.get_rank()}").write_text(json.dumps(seen))
dist.barrier()
dist.destroy_process_group()
"""
RUN = ["gradbus", "run", "-n", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
TORCHRUN += ["--standalone", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("launcher", "name", "backend", "redirected"),
    [
        pytest.param(RUN, "nccl", "gradbus", True, id="gradbus run", marks=pytest.mark.every_torch),
        pytest.param([*RUN, "--no-redirect"], "gloo", "gloo", False, id="the switch"),
        pytest.param([*RUN, "--no-redirect"], "gradbus", "gradbus", False, id="by name"),
        pytest.param(
            ["env", "GRADBUS_REDIRECT=1", *TORCHRUN], "gloo", "gradbus", True, id="torchrun"
        ),
    ],
)
def test_a_script_that_never_imports_gradbus(launcher, name, backend, redirected, daemon, folder):
    done = run(*launcher, sys.executable, "-c", SCRIPT, name, cwd=folder)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert json.loads((folder / f"seen{rank}").read_text()) == [redirected, name, backend, 3]
    lines = [line for line in done.stderr.splitlines() if line.startswith("gradbus: ")]
    assert len(lines) == redirected
    assert all(f'runs on gradbus in place of "{name}"' in line for line in lines)


@pytest.fixture
def redirected(daemon, folder):
    """Calls `body(init)` in each rank, where `init` takes init_process_group's other arguments."""

    def start(body, world_size=2, value="1"):
        store = f"file://{tempfile.mkdtemp(dir=folder)}/store"

        def main(rank):
            def init(*args, **kwargs):
                dist.init_process_group(
                    *args, init_method=store, rank=rank, world_size=world_size, **kwargs
                )

            os.environ["GRADBUS_REDIRECT"] = value
            redirect_if_asked()
            outcome = body(init)
            dist.barrier()
            dist.destroy_process_group()
            return outcome

        first, *others = run_processes(world_size, main)
        assert others == [first] * len(others)
        return first

    return start


def describe(group=None):
    """Returns the name that the script sees, whether gradbus serves the CPU, and a sum of ones."""
    total = torch.ones(1)
    dist.all_reduce(total, group=group)
    return dist.get_backend(group), "cpu:gradbus" in dist.get_backend_config(group), total.item()


def nccl_options():
    return dist.ProcessGroupNCCL.Options() if dist.is_nccl_available() else object()


@pytest.mark.every_torch
@pytest.mark.parametrize(
    ("name", "seen"),
    [
        ("gloo", "gloo"),
        ("NCCL", "nccl"),
        (None, "undefined"),
        ("cpu:gloo,cuda:nccl", "cpu:gloo,cuda:nccl"),
        ("gradbus", "gradbus"),
    ],
)
def test_the_default_group_runs_on_gradbus_and_keeps_its_name(redirected, name, seen):
    def body(init):
        init(name, pg_options=None if name == "gradbus" else nccl_options())
        assert (dist.get_backend() is dist.Backend.NCCL) == (seen == "nccl")
        outcome = describe(), len(status()["jobs"][0]["groups"][0]["ranks"])
        dist.barrier()
        return outcome

    assert redirected(body) == ((seen, True, 2), 2)


@pytest.mark.parametrize("value", ["", "0"])
def test_nothing_is_redirected_unless_the_variable_asks(redirected, value):
    def body(init):
        init("gloo")
        return describe(), status()["jobs"]

    assert redirected(body, value=value) == (("gloo", False, 2), [])


def test_another_value_of_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("GRADBUS_REDIRECT", "ye\ns")
    with pytest.raises(InvalidArgumentError, match=r"is 'ye\\ns'; set it to 1 or 0"):
        redirect_if_asked()


def test_another_backend_is_left_alone(redirected):
    def body(init):
        from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: PLC0415

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
        return dist.get_backend(), status()["jobs"]

    assert redirected(body, world_size=1) == ("fake", [])


@pytest.mark.every_torch
@pytest.mark.parametrize("name", ["gloo", "nccl"])
def test_side_groups_follow_unless_they_ask_for_gloo(redirected, name):
    def body(init):
        init(name)
        groups = {
            "unnamed": dist.new_group(),
            "alike": dist.new_group(backend=dist.get_backend()),
            "nccl": dist.new_group(None, None, "nccl", nccl_options()),
            "gloo": dist.new_group(backend="gloo"),
            "mixed": dist.new_group(backend="cpu:gloo,cuda:nccl"),
            "split": dist.split_group(None, [[0], [1]], pg_options=nccl_options()),
            "subgroups": dist.new_subgroups(1)[0],
        }
        return {key: describe(group) for key, group in groups.items()}

    assert redirected(body) == {
        "unnamed": (name, True, 2),
        "alike": (name, True, 2),
        "nccl": ("nccl", True, 2),
        "gloo": ("gloo", False, 2),
        "mixed": ("cpu:gloo,cuda:nccl", False, 2),
        "split": (name, True, 1),
        "subgroups": (name, True, 1),
    }


@pytest.mark.every_torch
def test_a_script_for_gloo_keeps_its_monitored_barrier(redirected):
    def body(init):
        init("gloo")
        dist.monitored_barrier(wait_all_ranks=True)
        return describe()

    assert redirected(body) == ("gloo", True, 2)


def test_the_process_that_saves_checkpoints_keeps_gloo(daemon, folder):
    (folder / "script.py").write_text("""
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

class Writer(dcp.FileSystemWriter):
    def finish(self, *args, **kwargs):
        print("saved on", dist.group.WORLD.name())
        super().finish(*args, **kwargs)

if __name__ == "__main__":
    dist.init_process_group("gloo")
    print("trained on", dist.group.WORLD.name(), flush=True)
    options = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    dcp.async_save({"a": torch.ones(2)}, storage_writer=Writer("saved"), **options).result()
""")
    done = run("gradbus", "run", "-n", "1", sys.executable, "-u", "script.py", cwd=folder)
    assert done.stdout == "trained on gradbus\nsaved on gloo\n", done.stderr


def test_a_device_mesh_that_initializes_by_itself(daemon):
    script = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
mesh = init_device_mesh("cpu", (2, 1))
assert [group.name() for group in mesh.get_all_groups()] == ["gradbus"] * 2
dist.barrier()
"""
    done = run(*RUN, sys.executable, "-c", script)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("in place of PyTorch's default backend") == 1


@pytest.mark.every_torch
def test_a_device_mesh_that_names_its_backends(redirected):
    def body(init):
        init("gloo")
        mesh = init_device_mesh("cpu", (2, 2), backend_override={0: "nccl", 1: "gloo"})
        return [describe(group) for group in mesh.get_all_groups()]

    assert redirected(body, world_size=4) == [("nccl", True, 2), ("gloo", False, 2)]
