import subprocess
import sys
from contextlib import ExitStack

import pytest
from click.testing import CliRunner

from messenger.cli import main


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch, _own_environment):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESSENGER_STATUS_DIR", str(tmp_path / "status"))
    monkeypatch.setenv("COLUMNS", "80")


@pytest.fixture
def run():
    """Run a command here. Whatever it prints for people must fit 80 columns."""

    def run(line, *more, status=0):
        result = CliRunner().invoke(main, [*line.split(), *more], catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" not in line:
            assert max(map(len, result.output.split("\n"))) <= 80, result.output
        return result

    return run


@pytest.fixture
def start():
    """Start a command in a process of its own."""
    with ExitStack() as stack:

        def start(line, *more, **streams):
            command = [sys.executable, "-m", "messenger", *line.split(), *more]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
            process = stack.enter_context(subprocess.Popen(command, text=True, **streams))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def serve(start):
    def serve(*flags):
        process = start("serve --listen 127.0.0.1:0 --name osd.0", *flags)
        process.address = process.stdout.readline().split()[-1]
        return process

    return serve
