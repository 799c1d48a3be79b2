"""Hosts and a Slurm of our own, in network namespaces that end with their processes. Nothing else can reach them."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.launch.support import started
from tests.support import wait_until

SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={0}/munge.socket,cred_expire=5
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/%n
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/%n.pid
SlurmctldLogFile={0}/controller.log
SlurmdLogFile={0}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16818 CPUs=2
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=16819 CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
"""


class Host:
    """A simulated host. `enter` is the prefix that runs a command there."""

    def __init__(self, pid):
        self.pid, self.enter = pid, ["nsenter", f"--target={pid}", "--net", "--mount", "--uts"]

    def command(self, *words):
        return [*self.enter, f"--wd={Path.cwd()}", *map(str, words)]

    def run(self, *words):
        return subprocess.run(self.command(*words), capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def host(name, names, folder):
    """Start a simulated host, with `names` as its /etc/hosts."""
    (folder / name).write_text(names)
    with started("unshare", "--net", "--mount", "--uts", "sleep", "infinity") as holder:
        wait_until(lambda: holder.poll() is not None or Path(f"/proc/{holder.pid}/comm").read_text() == "sleep\n")
        assert holder.poll() is None, f"namespaces need root: {holder.stderr.read()}"
        it = Host(holder.pid)
        it.run("mount", "--bind", folder / name, "/etc/hosts")
        it.run("hostname", name)
        it.run("ip", "link", "set", "lo", "up")
        it.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with 127.0.0.1 alone, name look-ups fail
        yield it


@pytest.fixture
def hosts(tmp_path):
    """Start the hosts alpha and beta, joined by a link that is `wire` on both."""
    names = "127.0.0.1 localhost\n10.0.0.1 alpha\n10.0.0.2 beta\n"
    with host("alpha", names, tmp_path) as alpha, host("beta", names, tmp_path) as beta:
        alpha.run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", beta.pid)
        for number, machine in enumerate((alpha, beta), 1):
            machine.run("ip", "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            machine.run("ip", "link", "set", "wire", "up")
        yield alpha, beta


@pytest.fixture(scope="module")
def slurm():
    """Start a cluster with the nodes n1 and n2, and yield its login node."""
    assert shutil.which("slurmctld"), "install Debian's slurm-wlm and munge"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # munge requires it of all folders above its socket, which rules out pytest's
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o400)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        login = stack.enter_context(host("login", "127.0.0.1 localhost login n1 n2\n", folder))

        def serve(*words):
            stack.enter_context(started(*login.enter, *words, errors=subprocess.DEVNULL))

        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        serve("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        serve("slurmctld", "-D", "-c")
        for node in ("n1", "n2"):
            serve("slurmd", "-D", "-N", node)
        wait_until(lambda: login.run("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield login
        login.run("scancel", "--user=root")
        wait_until(lambda: not login.run("squeue", "--noheader"))
