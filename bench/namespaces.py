"""Simulates nodes on one machine, as network namespaces on a bridge. The tests use them too."""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from subprocess import PIPE

INTERFACE = "eth0"


def why_unavailable() -> str | None:
    """Returns why namespaces cannot be made here, or None if they can."""
    if missing := [
        tool
        for tool in ("ip", "ss", "tc", "nsenter", "setpriv", "unshare")
        if not shutil.which(tool)
    ]:
        return f"{' and '.join(missing)} must be installed, from iproute2 and util-linux"
    attempt = subprocess.run(
        ["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True, text=True
    )
    return attempt.stderr.strip() if attempt.returncode else None


class Node:
    """A namespace, which lasts as long as the process that holds it."""

    def __init__(self, stack: ExitStack, name: str, address: str = "") -> None:
        self.name, self.address = name, address
        script = f"echo {name} > /proc/sys/kernel/hostname; echo; exec cat"
        holder = stack.enter_context(
            subprocess.Popen(
                ["unshare", "--net", "--uts", "sh", "-c", script], stdin=PIPE, stdout=PIPE
            )
        )
        # Forks may keep its input open.
        stack.callback(holder.kill)
        assert holder.stdout
        holder.stdout.readline()
        self.pid = holder.pid
        self.prefix = ["nsenter", f"--target={self.pid}", "--net", "--uts"]
        self.run("ip link set lo up")

    def run(self, command: str) -> str:
        return subprocess.check_output([*self.prefix, *command.split()], text=True)

    def sent_bytes(self) -> int:
        """Returns the bytes sent so far, with every frame's headers. The link must be shaped."""
        return int(json.loads(self.run(f"tc -json -stats qdisc show dev {INTERFACE}"))[0]["bytes"])

    def sent_segments(self) -> int:
        """Returns how many TCP segments with data the open connections have sent."""
        return sum(map(int, re.findall(r"data_segs_out:(\d+)", self.run("ss --tcp --info"))))


class Network(ExitStack):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.switch = Node(self, "switch")
        self.switch.run("ip link add bridge0 up type bridge")
        self.nodes = [Node(self, f"node{i}", f"10.77.0.{i + 1}") for i in range(count)]
        for node in self.nodes:
            self.switch.run(
                f"ip link add {node.name} up type veth peer {INTERFACE} netns {node.pid}"
            )
            self.reconnect(node)
            node.run(f"ip address add {node.address}/24 dev {INTERFACE}")
            node.run(f"ip link set {INTERFACE} up")

    def cut(self, node: Node) -> None:
        """Drops all the node's packets, without telling anyone."""
        self.switch.run(f"ip link set {node.name} nomaster")

    def reconnect(self, node: Node) -> None:
        self.switch.run(f"ip link set {node.name} master bridge0")

    def partition(self, *nodes: Node) -> None:
        """Cuts these nodes off from each other, but not from the rest."""
        for node in nodes:
            self.switch.run(f"ip link set {node.name} type bridge_slave isolated on")

    def shape(self, bits_per_second: int) -> None:
        for node in self.nodes:
            node.run(
                f"tc qdisc replace dev {INTERFACE} root tbf rate {bits_per_second} "
                "burst 256kb latency 50ms"
            )
