"""Runs the commands under strace, and prints the network calls of each as JSON. Start it in a new network namespace.

The only thing there to reach is a mock hub on loopback, which every command is told to use.
"""

import fcntl
import json
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pexpect

from tests.support.mock_hub import MockHub

_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
# A look-up of a name makes a socket too: to a name server, or to a local daemon. socketpair, which asyncio uses, is
# not a call of these.
_CALLS = "socket,connect,bind"


def _chat(command, environment):
    child = pexpect.spawn(command[0], command[1:], env=environment | {"TERM": "xterm-256color"}, timeout=60)
    child.expect("question, or type")
    child.send("When are the tomatoes watered?\r")
    child.expect("garden.txt")
    child.send("/quit\r")
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus, ""


def _plain(command, environment):
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    return result.returncode, result.stdout + result.stderr


def main(scratch, commands):
    assert [name for _, name in socket.if_nameindex() if _is_up(name)] == [], "this is not a new network namespace"
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH14x", b"lo", _UP))
    hub, log, results = MockHub(), Path(scratch, "calls"), []
    unset = re.compile(r"(?i).*(_proxy|_offline|_token)")
    environment = {name: value for name, value in os.environ.items() if not unset.fullmatch(name)}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    tracer = ["strace", "--follow-forks", "--seccomp-bpf", f"--trace={_CALLS},execve", f"--output={log}"]
    for arguments in json.loads(commands):
        hub.requests.clear()
        run = _chat if arguments[0] == "chat" else _plain
        status, output = run([*tracer, sys.executable, "-m", "edge_rag", *arguments], environment)
        calls = re.findall(r"^\d+ +(\w+\(.*)", log.read_text(), re.M)
        network = [call for call in calls if not call.startswith("execve")]
        traced = {"processes": len(calls) - len(network), "calls": network, "requests": len(hub.requests)}
        results.append({"status": status, "output": output, **traced})
    print(json.dumps({"port": hub.server_port, "results": results}))


def _is_up(name):
    with socket.socket() as handle:
        return struct.unpack("16sH14x", fcntl.ioctl(handle, _GET_FLAGS, struct.pack("32s", name.encode())))[1] & _UP


if __name__ == "__main__":
    main(*sys.argv[1:])
