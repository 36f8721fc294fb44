"""This node's name, address, cores and GPUs."""

import socket
import time
from dataclasses import dataclass

import psutil

from keepstep.errors import UserError, suggest
from keepstep.launch import schedulers
from keepstep.launch.config import LaunchConfig
from keepstep.protocol.channel import Address


@dataclass(frozen=True)
class Node:
    name: str
    index: int  # orders the nodes, and so the ranks
    host: str  # the name or address at which other nodes reach this one
    bind: str
    interface: str | None
    neighbours: int  # the number of agents on this machine, including this one but not the spares
    local: bool = False
    rack: str = ""  # if the scheduler knows it
    is_guest: bool = False  # the node has joined a job that was already running
    guest_job: str | None = None  # the scheduler's id of the job that a guest runs in, if any

    @classmethod
    def of(cls, config: LaunchConfig, name: str, index: int) -> "Node":
        launcher = config.launcher
        if launcher.kind == "local":
            return cls(name, index, "127.0.0.1", "127.0.0.1", "lo", launcher.nodes, True)
        if launcher.interface:
            address = _address(launcher.interface)
            return cls(name, index, address, address, launcher.interface, 1)
        if given := schedulers.detect().address:
            if ":" in given:
                raise UserError(f"{name} has the address {given}, and agents need IPv4. Set launcher.interface.")
            return cls(name, index, given, given, None, 1)
        host = socket.gethostname()
        _require_address(host, config.node_timeout)
        return cls(name, index, host, "", None, 1)

    def listen(self) -> socket.socket:
        return socket.create_server((self.bind, 0), backlog=socket.SOMAXCONN)

    def address_of(self, listener: socket.socket) -> Address:
        return self.host, listener.getsockname()[1]

    def threads(self, workers: int) -> int:
        return max(1, schedulers.cores() // (workers * self.neighbours))

    def first_gpu(self, workers: int) -> int:
        return self.index * workers if self.local else 0


def unresolved(host: str, error: OSError) -> UserError:
    return UserError(
        f"The host name {host} does not resolve on {socket.gethostname()} ({error.strerror}). Name a network with "
        f"launcher.interface, so that the nodes use its addresses. This one has: {', '.join(psutil.net_if_addrs())}."
    )


def _require_address(host: str, seconds: float) -> None:
    """Raises UserError unless the name resolves. A name server that is down gets `seconds` to come back."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            socket.getaddrinfo(host, None)
            return
        except socket.gaierror as error:
            if error.errno != socket.EAI_AGAIN or time.monotonic() > deadline:
                raise unresolved(host, error) from None
        time.sleep(0.5)


def _address(interface: str) -> str:
    interfaces = psutil.net_if_addrs()
    for address in interfaces.get(interface, ()):
        if address.family == socket.AF_INET:
            return address.address
    raise UserError(
        f"launcher.interface={interface} has no IPv4 address on {socket.gethostname()}, "
        f"whose interfaces are {', '.join(interfaces)}.{suggest(interface, interfaces)}"
    )
