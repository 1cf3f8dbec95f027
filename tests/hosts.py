"""Several machines on one: each has its own network, processes and name, and a cable to a switch."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from support import PACELINE, running


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


class Host:
    def __init__(self, name, address, switch, folder, cleanup):
        self.name, self.address, self._switch, self._cleanup = name, address, switch, cleanup
        self._space, self._names = f"{switch}-{name}", folder / f"hosts-{name}"
        ip("netns", "add", self._space)
        cleanup.callback(ip, "netns", "delete", self._space)
        ip("-n", switch, "link", "add", "name", name, "type", "veth", "peer", "name", "cable", "netns", self._space)
        ip("-n", switch, "link", "set", "dev", name, "master", "hub", "up")
        ip("-n", self._space, "address", "add", f"{address}/24", "dev", "cable")
        for interface in ("lo", "cable"):
            ip("-n", self._space, "link", "set", interface, "up")

    def learn_names(self, hosts):
        """As on Debian, a machine's own name is a loopback address to itself."""
        lines = [f"{'127.0.1.1' if host is self else host.address} {host.name}" for host in hosts]
        # torch looks each address up in this form, and warns if it cannot.
        lines += [f"::ffff:{address} any" for address in ("127.0.0.1", *(host.address for host in hosts))]
        self._names.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))

    @property
    def prefix(self):
        """Runs a command as the machine's first process. Killing it kills all that it started."""
        spaces = ["--pid", "--fork", "--kill-child", "--mount-proc", "--uts"]
        boot = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        return ["ip", "netns", "exec", self._space, "unshare", *spaces, "sh", "-c", boot, self.name, str(self._names)]

    def start(self, *command, **options):
        return self._cleanup.enter_context(running(*self.prefix, *command, **options))

    def launch(self, *arguments, **options):
        return self.start(*PACELINE, "launch", *arguments, **options)

    def cut(self):
        """Packets are dropped, and neither side is told."""
        ip("-n", self._switch, "link", "set", "dev", self.name, "nomaster")


@contextmanager
def cluster(folder, *names):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2, for network namespaces")
    switch = f"paceline-{secrets.token_hex(4)}"
    with ExitStack() as cleanup:
        ip("netns", "add", switch)
        cleanup.callback(ip, "netns", "delete", switch)
        ip("-n", switch, "link", "add", "name", "hub", "type", "bridge")
        ip("-n", switch, "link", "set", "dev", "hub", "up")
        hosts = [Host(name, f"10.77.0.{n}", switch, folder, cleanup) for n, name in enumerate(names, 1)]
        for host in hosts:
            host.learn_names(hosts)
        yield hosts
