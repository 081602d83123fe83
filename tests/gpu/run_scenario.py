"""Runs one of torch_scenarios.py on two ranks, with daemons of its own.

    python run_scenario.py cuda NAME
    python run_scenario.py --list

It needs only PyTorch, so that the GPU bundle can run it. It exits with 77 for a scenario that needs
a GPU when the device is "cpu".
"""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

RANKS = 2
ENDED = 70  # The exit code of a process whose stream waited for an operation that failed.


class Scenario(NamedTuple):
    function: str  # Of torch_scenarios.py.
    variables: tuple = ()
    daemons: int = 1
    exit_codes: tuple = (0, 0)
    needs_gpu: bool = False


EXPANDABLE = (("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),)
# Ranks on one GPU take the path between GPUs, even for these small models.
COPIES = (("GRADBUS_ALWAYS_COPY", "true"), ("GRADBUS_CHUNK_SIZE", "16KiB"))
# The memory is staged, and all streams share one hardware queue.
HARDEST = (
    ("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync"),
    ("CUDA_DEVICE_MAX_CONNECTIONS", "1"),
)

# The most telling come first. The bundle runs those whose names end in "alone" one at a time.
SCENARIOS = {
    "ddp": Scenario("ddp_in_place"),
    "lost-rank": Scenario("lost_rank", exit_codes=(ENDED, -signal.SIGKILL), needs_gpu=True),
    "two-nodes": Scenario("two_nodes", daemons=2),
    "fsdp2": Scenario("fsdp2"),
    "hsdp": Scenario("hsdp"),
    "ddp-by-copies": Scenario("ddp_in_place", COPIES, needs_gpu=True),
    "hsdp-by-copies": Scenario("hsdp", COPIES, needs_gpu=True),
    "fine-tuning": Scenario("fine_tuning"),
    "messages-staged": Scenario("messages", HARDEST, needs_gpu=True),
    "recovery": Scenario("recovery", exit_codes=(0, -signal.SIGKILL)),
    "tensor-parallel": Scenario("tensor_parallel"),
    "collectives": Scenario("collectives"),
    "messages": Scenario("messages"),
    "lost-sender": Scenario("lost_sender", exit_codes=(ENDED, -signal.SIGKILL), needs_gpu=True),
    "lost-daemon": Scenario("lost_daemon", exit_codes=(ENDED, 0), needs_gpu=True),
    "side-streams": Scenario("side_streams", needs_gpu=True),
    "side-streams-expandable": Scenario("side_streams", EXPANDABLE, needs_gpu=True),
    "ddp-expandable": Scenario("ddp_in_place", EXPANDABLE, needs_gpu=True),
    "ddp-staged": Scenario("ddp", HARDEST, needs_gpu=True),
    "fsdp2-bfloat16": Scenario("fsdp2_bfloat16", EXPANDABLE),
    "fsdp1": Scenario("fsdp1", needs_gpu=True),
    "zero": Scenario("zero"),
    "sync-batch-norm": Scenario("sync_batch_norm", needs_gpu=True),
    "cuda-graph": Scenario("cuda_graph", needs_gpu=True),
    "compiled-graph": Scenario("compiled_graph", needs_gpu=True),
    "out-of-memory-alone": Scenario("out_of_memory", needs_gpu=True),
    "out-of-memory-expandable-alone": Scenario("out_of_memory", EXPANDABLE, needs_gpu=True),
}


@contextlib.contextmanager
def daemon_at(socket):
    # NCCL takes daemons with different ids for different hosts, even on one GPU.
    variables = os.environ | {"NCCL_HOSTID": socket}
    command = ["gradbusd", "--socket", socket, "--interface", "lo"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=variables) as daemon:
        try:
            daemon.stderr.readline()  # It says that it is listening.
            yield
        finally:
            daemon.kill()
            print(daemon.stderr.read(), end="", file=sys.stderr)


def run_rank(body, device_type, rank, folder, socket):
    import torch  # noqa: PLC0415 - listing the scenarios takes no PyTorch

    os.environ["GRADBUS_SOCKET"] = socket
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    torch.distributed.init_process_group(
        "gradbus",
        f"file://{folder}/store",
        timedelta(seconds=60),
        RANKS,
        rank,
        device_id=device if device_type == "cuda" else None,
    )
    body(rank, device, Path(folder))
    torch.distributed.destroy_process_group()


def main():
    if sys.argv[1:] == ["--list"]:
        return print(*SCENARIOS, sep="\n")
    device_type, scenario = sys.argv[1], SCENARIOS[sys.argv[2]]
    if scenario.needs_gpu and device_type != "cuda":
        print("needs a GPU and PyTorch for CUDA", end="")
        return 77
    os.environ.update(scenario.variables, GLOO_SOCKET_IFNAME="lo")
    import torch_scenarios  # noqa: PLC0415 - PyTorch reads those variables when it is imported

    body = getattr(torch_scenarios, scenario.function)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        sockets = [f"{folder}/{node}.sock" for node in range(scenario.daemons)]
        for socket in sockets:
            stack.enter_context(daemon_at(socket))
        ranks = [
            multiprocessing.get_context("fork").Process(
                target=run_rank,
                args=(body, device_type, rank, folder, sockets[rank % len(sockets)]),
            )
            for rank in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    codes = tuple(process.exitcode for process in ranks)
    return codes != scenario.exit_codes and f"the ranks exited with {codes}"


if __name__ == "__main__":
    sys.exit(main() or 0)
