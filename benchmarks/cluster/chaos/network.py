"""Hosts in network namespaces, on a bridge in one outer namespace that has no way out."""

import itertools
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

# With process ids of its own too, so that nothing outlives the command, even if it is killed.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_NOBODY = "02:00:00:00:00:00"  # an Ethernet address that no host has


def in_outer_namespace(command: Sequence[str]) -> list[str]:
    """The namespace ends with its caller. A shell stays as its process 1, to reap orphans."""
    return ["setpriv", "--pdeathsig=KILL", *UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", *command]


@dataclass(frozen=True)
class Host:
    address: str
    holder: psutil.Process  # it keeps the host's namespace in being
    interface: str = "eth0"

    def command(self, *words: str) -> list[str]:
        return ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net", *words]

    def ip(self, *lines: str) -> None:
        path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
        command = self.command("ip", "-batch", "-")
        subprocess.run(command, input="\n".join(lines), text=True, check=True, env=path)

    def processes(self) -> list[psutil.Process]:
        """Without the holder."""
        namespace, found = os.readlink(f"/proc/{self.holder.pid}/ns/net"), []
        for process in psutil.process_iter():
            with suppress(OSError):  # it has ended
                if os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                    found.append(process)
        return [process for process in found if process != self.holder]


class Network:
    """This process's namespace is the head's, and has the bridge."""

    def __init__(self) -> None:
        if os.getppid() != 1 or list(psutil.net_if_stats()) != ["lo"]:
            raise RuntimeError(
                "the network is built only in a fresh namespace, never the machine's"
            )
        self.head = Host("10.77.0.1", psutil.Process(), "switch")
        self.head.ip(
            "link set lo up",
            # Or the bridge would take a port's address, and change it when that port goes.
            "link add switch address 02:00:00:00:00:01 up type bridge",
            f"address add {self.head.address}/16 dev switch",
        )
        self._hosts = {self.head}
        self._numbers = itertools.count(2)

    def add_host(self) -> Host:
        """No address is used twice."""
        hold = ["unshare", "--net", "sh", "-c", "echo && exec sleep infinity >&-"]
        holder, number = subprocess.Popen(hold, stdout=subprocess.PIPE), next(self._numbers)
        assert holder.stdout
        with holder.stdout:
            holder.stdout.readline()  # it has its namespace now
        host = Host(f"10.77.{number // 256}.{number % 256}", psutil.Process(holder.pid))
        self.head.ip(
            f"link add port{holder.pid} type veth peer name eth0 netns {holder.pid}",
            f"link set port{holder.pid} master switch up",
        )
        host.ip("link set lo up", f"address add {host.address}/16 dev eth0", "link set eth0 up")
        self._hosts.add(host)
        return host

    def unplug(self, host: Host) -> None:
        self.head.ip(f"link set port{host.holder.pid} nomaster")

    def remove_host(self, host: Host) -> None:
        """Kills all that runs there. Unless the host is unplugged, its peers get resets."""
        while processes := host.processes():
            for act in (psutil.Process.suspend, psutil.Process.kill):  # none sees another die
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        act(process)
        self._hosts.remove(host)
        host.holder.kill()

    @contextmanager
    def cut(self, one: Host, other: Host) -> Iterator[None]:
        """Packets between the two vanish. A route that dropped them would tell their sender."""
        directions = ((one, other), (other, one))
        for host, peer in directions:
            host.ip(f"neighbor replace {peer.address} lladdr {_NOBODY} dev {host.interface}")
        try:
            yield
        finally:
            for host, peer in directions:
                if host in self._hosts:
                    host.ip(f"neighbor delete {peer.address} dev {host.interface}")
