"""`teletensor run`."""

import os
import pkgutil
import sys
import zipfile
import zipimport
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from teletensor.client.clusters.cluster_spec import cluster_from_environment
from teletensor.client.session import EagerSession
from teletensor.client.support.requirements import require_torch
from teletensor.common.errors import Error
from teletensor.common.flags import client_tls_flags, flag, tls_from, token_flag


@click.command("run", context_settings={"allow_interspersed_args": False})
@flag("--cluster", metavar="HOST:PORT,...", help="The workers, in any form that TELETENSOR_CLUSTER takes.")
@token_flag
@client_tls_flags
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run_command(cluster: str | None, token: str | None, script: str, arguments: Sequence[str], **flags: Any) -> None:
    """Run a PyTorch script in which "cuda" means the workers' devices.

    The workers need --pytorch. Without a cluster, local workers are started, and they use this machine's CPU.
    """
    try:
        require_torch()
        from teletensor.client.pytorch import as_cuda, registration  # The other commands load no torch.

        registration.register()
        as_cuda.apply()
        if cluster:
            os.environ["TELETENSOR_CLUSTER"] = cluster
        if workers := cluster_from_environment():
            EagerSession(workers, token=token, tls=tls_from(**flags))
        else:
            click.echo("No --cluster or TELETENSOR_CLUSTER is set, so the script runs on this machine's CPU.", err=True)
    except (Error, ImportError) as error:
        raise click.ClickException(str(error)) from None
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    try:
        _run_as_main(script)
    except (Exception, KeyboardInterrupt) as error:  # Click would hide some, and its frames are of no interest.
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != script:
            trace = trace.tb_next
        sys.last_value = error.with_traceback(trace)  # After Ctrl-C, sessions close without waiting.
        sys.excepthook(type(error), error, trace)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _run_as_main(script: str) -> None:
    """Unlike `runpy`, it leaves the script as `__main__`, where threads and exit handlers pickle its classes from."""
    if zipfile.is_zipfile(script):
        sys.path.insert(0, script)
        code = zipimport.zipimporter(script).get_code("__main__")
    else:
        with open(script, "rb") as file:
            code = pkgutil.read_code(file) or compile(Path(script).read_bytes(), script, "exec")
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = script
    exec(code, vars(main))
