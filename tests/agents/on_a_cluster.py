"""Runs the experiment here, then on a Ray cluster of its own. Start it only where loopback is the only network."""

import fcntl
import socket
import struct
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import promptvet
from promptvet.runs import session

SET_INTERFACE_FLAGS = 0x8914
UP = 1

assert not Path("/proc/net/route").read_text().splitlines()[1:], "this process can reach a network"
with socket.socket() as probe:
    fcntl.ioctl(probe, SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", UP))
head = ["start", "--head", "--node-ip-address=127.0.0.1", "--port=6379", "--num-cpus=1", "--include-dashboard=false"]
ray = Path(sys.executable).with_name("ray")
subprocess.run([ray, "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
subprocess.run([ray, *head, "--object-store-memory=80000000", "--disable-usage-stats"], check=True)
session.Mirror = Mock()
for name in ("local", "ray"):
    Path(f"{name}.json").write_text(promptvet.optimize(f"{name}.yaml").model_dump_json())
