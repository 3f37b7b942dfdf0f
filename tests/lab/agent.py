"""Runs in each guest, with the slow imports done, and forks once for each job.

From the test come (job, "start" | "message" | "signal", value). Back go (job, kind, value), where
the kind is "message", "stdout", "stderr", "returned", "raised" or, last of all, "ended".
"""

import gc
import importlib
import inspect
import os
import pickle
import select
import selectors
import signal
import socket
import sys
import traceback
from pathlib import Path

import trio

from . import guest, wire

PRELOAD = [
    *("messenger", "messenger.transports.rdma", "messenger.fabric.devices", "messenger.cli"),
    *("msgpack", "pyroute2", "click", "rich.console", "rich.table", "rich.progress"),
    "cryptography.hazmat.primitives.asymmetric.x25519",
    "cryptography.hazmat.primitives.ciphers.aead",
    "cryptography.x509",
    "OpenSSL.SSL",
    *("multiprocessing.popen_fork", "encodings.idna"),
]


def run_job(call):
    try:
        function, args = pickle.loads(call)
        if inspect.iscoroutinefunction(function):
            value = trio.run(function, *args)
        else:
            value = function(*args)
        wire.write(guest.pipe, ("returned", value))
    except BaseException:
        wire.write(guest.pipe, ("raised", traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()


class Agent:
    def __init__(self, port):
        self.port = port
        self.selector = selectors.DefaultSelector()
        self.selector.register(port, selectors.EVENT_READ)
        self.jobs = {}  # id: (pid, {kind: fd})

    def serve(self):
        wire.write(self.port, (0, "message", "ready"))
        while True:
            key, _ = self.selector.select()[0]
            if key.fd == self.port:
                self.obey(*wire.read(self.port))
            else:
                self.relay(key.fd, *key.data)

    def obey(self, job, kind, value):
        if kind == "start":
            self.start(job, value)
        elif job in self.jobs:
            pid, fds = self.jobs[job]
            try:
                if kind == "signal":
                    os.killpg(pid, value)
                else:
                    wire.write(fds["pipe"], value)
            except (OSError, KeyError):
                pass  # it has just ended

    def start(self, job, call):
        pipe = [end.detach() for end in socket.socketpair()]
        ends = {"pipe": pipe, "stdout": os.pipe(), "stderr": os.pipe()}
        if not (pid := os.fork()):
            try:
                os.setpgid(0, 0)
                os.dup2(ends["stdout"][1], 1)
                os.dup2(ends["stderr"][1], 2)
                self.selector.close()
                guest.pipe = os.dup2(pipe[1], self.port, inheritable=False)
                os.closerange(self.port + 1, 1024)
                run_job(call)
            finally:
                os._exit(0)
        os.setpgid(pid, pid)
        fds = {kind: ours for kind, (ours, _) in ends.items()} | {"exit": os.pidfd_open(pid)}
        for _, theirs in ends.values():
            os.close(theirs)
        for kind, fd in fds.items():
            self.selector.register(fd, selectors.EVENT_READ, (job, kind))
        self.jobs[job] = pid, fds

    def relay(self, fd, job, kind):
        if kind == "exit":
            self.reap(job)
            return
        try:
            if kind == "pipe":
                wire.write(self.port, (job, *wire.read(fd)))
            elif data := os.read(fd, 65536):
                wire.write(self.port, (job, kind, data))
            else:
                raise EOFError
        except (EOFError, ConnectionError):
            self.forget(job, kind)

    def forget(self, job, kind):
        fd = self.jobs[job][1].pop(kind)
        self.selector.unregister(fd)
        os.close(fd)

    def reap(self, job):
        pid, fds = self.jobs[job]
        self.forget(job, "exit")
        for kind, fd in list(fds.items()):
            while kind in fds and select.select([fd], [], [], 0)[0]:
                self.relay(fd, job, kind)
            if kind in fds:  # a child of the job still has it
                self.forget(job, kind)
        del self.jobs[job]
        wire.write(self.port, (job, "ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def main():
    port = os.open(next(Path("/dev").glob("vport*p1")), os.O_RDWR)
    for name in [*PRELOAD, *sys.argv[1:]]:
        try:
            importlib.import_module(name)
        except Exception:
            traceback.print_exc()  # a job that needs it fails in the same way, in sight of the test
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    gc.freeze()
    Agent(port).serve()


if __name__ == "__main__":
    main()
