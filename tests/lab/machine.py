"""The test's side of the lab: booting the guests, and running jobs in them."""

import compileall
import itertools
import os
import pickle
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import guest, install, wire

ROOT = Path(__file__).parents[2]
CABLES = 3
TIMEOUT = 90
CABLE_BUFFER = 16 << 20
SO_RCVBUFFORCE = 33

BOOT = """export PATH={path}:/usr/sbin:/sbin HOME=/tmp LANG=C.UTF-8 PYTHONPATH={source}
mount -t proc proc /proc; mount -t sysfs sysfs /sys; mount -t devtmpfs dev /dev
mkdir -p /dev/shm /lib/modules; mount -t tmpfs shm /dev/shm; ln -s /proc/self/fd /dev/fd
mount -t tmpfs modules /lib/modules; ln -s {modules} /lib/modules/; mount -t tmpfs run /run
modprobe -a virtio_net virtio_console crc32_generic crc32c_generic 8021q rdma_rxe rdma_ucm siw
chmod 666 /dev/infiniband/rdma_cm; ip link set lo up; ulimit -l unlimited; hostname $HOST
cd {source}
{python} -m tests.lab.agent {preload}
/busybox poweroff -f
"""


class JobError(AssertionError):
    """A job raised, died, or kept the test waiting."""


class Job:
    """A process in a guest. `stdout` and `stderr` hold what it has printed so far."""

    def __init__(self, host, number, name):
        self._host, self._number, self._name = host, number, name
        self._changed = threading.Condition()
        self._messages = []
        self._outcome = None
        self._ended = None
        self.stdout = self.stderr = ""

    def send(self, value):
        """For `guest.receive` in the job."""
        self._host.tell(self._number, "message", value)

    def receive(self, timeout=TIMEOUT):
        """The job's next `guest.send`."""
        self._wait(lambda: self._messages, "send a message", timeout)
        return self._messages.pop(0)

    def wait_for_output(self, text, timeout=TIMEOUT):
        self._wait(lambda: text in self.stdout + self.stderr, f"print {text!r}", timeout)

    def result(self, timeout=TIMEOUT):
        self._wait(lambda: self._ended is not None, "end", timeout)
        if self._outcome is None or self._outcome[0] == "raised":
            raise self._error("failed")
        return self._outcome[1]

    def signal(self, number):
        self._host.tell(self._number, "signal", number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self._wait(lambda: self._ended is not None, "die", TIMEOUT)

    def deliver(self, kind, value):
        with self._changed:
            if kind == "message":
                self._messages.append(value)
            elif kind in ("stdout", "stderr"):
                setattr(self, kind, getattr(self, kind) + value.decode(errors="replace"))
            elif kind == "ended":
                self._ended = value
            else:
                self._outcome = kind, value
            self._changed.notify_all()

    def _wait(self, condition, what, timeout):
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._ended is not None, timeout)
            if not condition():
                raise self._error(f"did not {what}")

    def _error(self, what):
        return JobError(f"{self._name} on host {self._host.name} {what}: {self.describe()}")

    def describe(self):
        state = "still running" if self._ended is None else f"exit status {self._ended}"
        outcome = self._outcome[1] if self._outcome else self._host.console()[-3000:]
        return f"{state}\n{outcome}\n{self.stdout[-4000:]}{self.stderr[-4000:]}"


class Host:
    def __init__(self, name, cables, folder):
        self.name = name
        self._console = folder / f"{name}.console"
        self._numbers = itertools.count(1)
        self._jobs = {0: Job(self, 0, "the agent")}
        self._port, theirs = socket.socketpair()
        self._writing = threading.Lock()
        # Without room for a second processor, QEMU drops the guest's memory barriers. A virtio
        # queue can then miss a notification and stop for good.
        command = f"""qemu-system-x86_64 -nodefaults -display none -no-reboot -accel tcg
            -smp 1,maxcpus=2 -cpu Westmere -m 2048
            -kernel {install.kernel()} -initrd {install.CACHE}/initrd
            -append 'console=ttyS0 quiet panic=-1 mitigations=off tsc=reliable cryptomgr.notests
                nr_cpus=1 net.ifnames=0 HOST={name}'
            -serial file:{self._console} -device virtio-rng-pci
            -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap
            -virtfs local,path={folder},mount_tag=lab,security_model=none
            -chardev socket,id=agent,fd={theirs.fileno()}
            -device virtio-serial-pci -device virtserialport,chardev=agent"""
        for number, cable in enumerate(cables):
            mac = f"02:00:00:00:0{name}:0{number}"
            command += f""" -netdev dgram,id=n{number},local.type=fd,local.str={cable.fileno()}
                -device virtio-net-pci,netdev=n{number},mac={mac},romfile="""
        with theirs:
            self._qemu = subprocess.Popen(
                # If we are killed, the guest must not live on.
                ["setpriv", "--pdeathsig", "KILL", *shlex.split(" ".join(command.split()))],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *(cable.fileno() for cable in cables)],
            )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def start(self, function, *args):
        """Call a module-level function, plain or async, in a new process in the guest."""
        number = next(self._numbers)
        job = self._jobs[number] = Job(self, number, function.__name__)
        self.tell(number, "start", pickle.dumps((function, args)))
        return job

    def run(self, function, *args):
        return self.start(function, *args).result()

    def cli(self, *arguments, env=None):
        """Start the `messenger` command. The job's result is its exit status."""
        return self.start(guest.cli, [str(argument) for argument in arguments], env or {})

    def sh(self, script, *, check=True):
        """Run bash with the fabric's functions, and return what it printed."""
        return self.finish_sh(self.start(guest.shell, script), check=check)

    def finish_sh(self, job, *, check=True):
        status, output = job.result()
        if check and status:
            raise JobError(f"a script on host {self.name} ended with status {status}:\n{output}")
        return output

    def rdma_counters(self, device):
        """Soft-RoCE's own counts, such as `sent_pkts`, `rcvd_pkts` and `rcvd_rnr_err`."""
        return self.run(guest.counters, f"infiniband/{device}/ports/1/hw_counters/*")

    def netdev_counters(self, netdev):
        """An interface's statistics, such as `tx_bytes` and `rx_bytes`."""
        return self.run(guest.counters, f"net/{netdev}/statistics/*")

    def console(self):
        return self._console.read_text(errors="replace") if self._console.exists() else ""

    def kill_jobs(self):
        for number, job in list(self._jobs.items()):
            if number:
                job.kill()

    def tell(self, number, kind, value):
        try:
            with self._writing:
                wire.write(self._port.fileno(), (number, kind, value))
        except BrokenPipeError:
            raise JobError(f"host {self.name} has stopped:\n{self.console()[-3000:]}") from None

    def wait_until_up(self):
        self._jobs[0].receive(timeout=300)

    def power_off(self):
        self._qemu.kill()
        self._qemu.wait()
        self._listener.join()
        self._port.close()

    def _listen(self):
        try:
            while True:
                number, kind, value = wire.read(self._port.fileno())
                job = self._jobs.pop(number) if kind == "ended" else self._jobs[number]
                job.deliver(kind, value)
        except (EOFError, OSError):
            for job in list(self._jobs.values()):
                job.deliver("ended", "unknown: the guest has stopped")


class Lab:
    def __init__(self, a, b):
        self.a, self.b = self.hosts = a, b
        self._fabric = None

    def fabric(self, name, *, reuse=False):
        """End all jobs, and build fabrics/NAME.sh in place of the former fabric.

        `reuse` promises to leave the fabric as it was found, so the next such caller can have it.
        """
        self.kill_jobs()
        if not (reuse and self._fabric == name):
            self._fabric = None
            self.sh(f"use_fabric {name}")
        self._fabric = name if reuse else None

    def distrust_fabric(self):
        """Have the next `fabric` built afresh, as after a test that stopped half-way."""
        self._fabric = None

    def sh(self, script):
        """Run a script on both hosts at once, and return the two outputs."""
        jobs = [host.start(guest.shell, script) for host in self.hosts]
        return [host.finish_sh(job) for host, job in zip(self.hosts, jobs, strict=True)]

    def kill_jobs(self):
        for host in self.hosts:
            host.kill_jobs()


def make_cable():
    """Two UDP sockets on loopback that hear only each other.

    Like a real cable it never pushes back. If it did, packets for a card that is down would stay
    queued in the other guest, where Soft-RoCE waits 50 s for them and then crashes the kernel.
    """
    ends = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(2)]
    for end in ends:
        end.bind(("127.0.0.1", 0))
        try:
            end.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, CABLE_BUFFER)
        except PermissionError:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, CABLE_BUFFER)
    for end, other in zip(ends, reversed(ends), strict=True):
        end.connect(other.getsockname())
    return ends


def snapshot(target):
    """The guests cache what they read, and would see a torn mixture of a tree that is edited."""
    for name in ("messenger", "tests", "examples", "benchmarks"):
        if (ROOT / name).exists():
            shutil.copytree(
                ROOT / name, target / name, ignore=shutil.ignore_patterns("__pycache__")
            )
    compileall.compile_dir(target, quiet=2)


@contextmanager
def open_lab(preload=()):
    """Boot both guests. `preload` names further modules for the agents to import just once."""
    install.install()
    with ExitStack() as stack:
        stack.enter_context(install.machine_lock("rdma-lab"))  # two guests fill two cores
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rdma-lab-")))
        folder.chmod(0o755)
        snapshot(folder / "source")
        values = {
            "path": os.environ["PATH"],
            "modules": install.modules(),
            "source": folder / "source",
            "python": sys.executable,
        }
        quoted = {name: shlex.quote(str(value)) for name, value in values.items()}
        (folder / "boot.sh").write_text(BOOT.format(preload=shlex.join(preload), **quoted))
        hosts = []
        cables = [make_cable() for _ in range(CABLES)]
        for name, ends in zip("ab", zip(*cables, strict=True), strict=True):
            hosts.append(Host(name, [stack.enter_context(end) for end in ends], folder))
            stack.callback(hosts[-1].power_off)
        for host in hosts:
            host.wait_until_up()
        yield Lab(*hosts)
