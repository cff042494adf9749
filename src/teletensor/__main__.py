"""The `teletensor` command."""

import click

from teletensor.client.monitoring.status_command import status_command
from teletensor.client.pytorch.run_command import run_command
from teletensor.server.command import worker_command


@click.group(commands=[worker_command, run_command, status_command])
@click.version_option(package_name="teletensor")
def main() -> None:
    """Run tensor code on other machines' devices as if they were local."""


if __name__ == "__main__":
    main(prog_name="teletensor")
