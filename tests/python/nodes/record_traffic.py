"""Records this namespace's TCP traffic until its input ends, and prints each stream as JSON."""

import json
import socket
import struct
import sys
from collections import defaultdict
from contextlib import suppress

EVERY_PROTOCOL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6

tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 2**28)
tap.bind((sys.argv[1], EVERY_PROTOCOL))
print(flush=True)
sys.stdin.read()

tap.setblocking(False)
streams = defaultdict(dict)
with suppress(BlockingIOError):
    while packet := tap.recv(2**20):
        if packet[0] != 0x45 or packet[9] != socket.IPPROTO_TCP:
            continue
        source, target, sequence, _, offset = struct.unpack_from("!HHIIB", packet, 20)
        ends = socket.inet_ntoa(packet[12:16]), source, socket.inet_ntoa(packet[16:20]), target
        if payload := packet[20 + offset // 4 :]:
            streams[ends].setdefault(sequence, payload)
_, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
assert dropped == 0
json.dump(
    [[ends[2:], b"".join(parts.values()).hex()] for ends, parts in streams.items()], sys.stdout
)
