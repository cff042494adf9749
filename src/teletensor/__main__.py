"""The `teletensor` command."""

import sys
from collections import UserDict
from typing import Any

import click

from teletensor.client.clusters.local_cluster import NO_WORKER_ON_WINDOWS
from teletensor.client.monitoring.status_command import status_command
from teletensor.client.pytorch.run_command import run_command


class _Commands(UserDict[str, Any]):
    """Holds a function for each command. Only `worker` imports the server, which needs calls that a laptop may lack."""

    def __getitem__(self, name: str) -> Any:
        return self.data[name]()


def _worker_command() -> click.Command:
    if sys.platform == "win32":
        return _refusal
    from teletensor.server.command import worker_command

    return worker_command


@click.command("worker", help=NO_WORKER_ON_WINDOWS, context_settings={"ignore_unknown_options": True})
@click.argument("flags", nargs=-1)
def _refusal(flags: tuple[str, ...]) -> None:
    raise click.ClickException(NO_WORKER_ON_WINDOWS)


@click.group(commands=_Commands(worker=_worker_command, run=lambda: run_command, status=lambda: status_command))
@click.version_option(package_name="teletensor")
def main() -> None:
    """Run tensor code on other machines' devices as if they were local."""


if __name__ == "__main__":
    main(prog_name="teletensor")
