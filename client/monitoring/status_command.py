"""`teletensor status`."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import click

from teletensor.client.clusters.cluster_spec import cluster_from_environment, tasks_of
from teletensor.client.monitoring.status import Report, as_data, as_tables, survey
from teletensor.client.support.tables import as_text, for_terminal
from teletensor.common.dialing import Dialer
from teletensor.common.errors import Error
from teletensor.common.flags import DEFAULT_ADDRESS, client_tls_flags, flag, parsed_by, seconds, tls_from, token_flag
from teletensor.common.tls import channel_credentials
from teletensor.common.transport import MAX_LISTED, credentials


@click.command("status")
@click.argument("addresses", nargs=-1)
@flag("--watch", is_flag=True, help="Refresh until Ctrl-C.")
@flag("--json", "is_json", is_flag=True, help="Print JSON. With --watch, one line per refresh.")
@flag(
    "--limit",
    type=click.IntRange(0, MAX_LISTED),
    default=20,
    show_default=True,
    help="The most tensors, variables, staging areas and parked ops to list for each worker.",
)
@flag("--interval", default=1.0, show_default=True, callback=parsed_by(seconds), help="Seconds between refreshes.")
@flag(
    "--timeout", default=5.0, show_default=True, callback=parsed_by(seconds), help="Seconds to wait for a first answer."
)
@token_flag
@client_tls_flags
def status_command(
    addresses: Sequence[str],
    watch: bool,
    is_json: bool,
    limit: int,
    interval: float,
    timeout: float,
    token: str | None,
    **tls_flags: Any,
) -> None:
    """Show what workers hold and wait for. The exit status is 1 if one does not answer.

    ADDRESSES are host:port. Without any, they come from TELETENSOR_CLUSTER or TF_CONFIG, or else it is 127.0.0.1:7470.
    Each flag can also be an environment variable: --tls-ca is TELETENSOR_TLS_CA.
    """
    try:
        tasks = tasks_of(" ".join(addresses) or cluster_from_environment() or DEFAULT_ADDRESS)
        encryption = channel_credentials(tls) if (tls := tls_from(**tls_flags)) else None
    except Error as error:
        raise click.UsageError(str(error)) from None
    dialer, reports = Dialer(credentials(token), encryption, tls.server_name if tls else None), []
    with contextlib.suppress(*[KeyboardInterrupt] * watch), _display(is_json, watch) as show:
        show(reports := survey(tasks, dialer, limit, timeout))
        while watch:
            time.sleep(interval)
            show(reports := survey(tasks, dialer, limit, timeout))
    sys.exit(not reports or any(report.error for report in reports))


@contextlib.contextmanager
def _display(is_json: bool, watch: bool) -> Iterator[Callable[[list[Report]], None]]:
    from rich.console import Console  # A worker is started by the same command, and does not need it.
    from rich.live import Live

    if is_json:
        yield lambda reports: click.echo(json.dumps(as_data(reports), indent=None if watch else 2))
    elif not (console := Console()).is_interactive:
        yield lambda reports: click.echo(as_text(as_tables(reports)) + "\n" * watch)
    elif watch:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda reports: live.update(for_terminal(as_tables(reports)), refresh=True)
    else:
        yield lambda reports: console.print(for_terminal(as_tables(reports)))
