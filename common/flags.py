"""Helpers for command-line flags. Each flag has a variable: `--memory-limit` has `TELETENSOR_MEMORY_LIMIT`."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.tls import Tls
from teletensor.common.transport import clean_token

DEFAULT_ADDRESS = "127.0.0.1:7470"
FILE = click.Path(dir_okay=False, path_type=Path)
# A key of `Context.meta`. A program that starts a worker passes every setting on the command line, and the variables
# that its user has set must not change them.
IGNORES_ENVIRONMENT = "teletensor.ignores_environment"


class _Flag(click.Option):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.envvar: str = "TELETENSOR_" + self.opts[0].removeprefix("--").replace("-", "_").upper()

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        return None if ctx.meta.get(IGNORES_ENVIRONMENT) else os.environ.get(self.envvar, "").strip() or None

    def get_error_hint(self, ctx: click.Context | None) -> str:
        is_set = ctx is not None and self.resolve_envvar_value(ctx)
        return f"'{self.opts[0]}'" + (f" or {self.envvar}" if is_set else "")


flag = partial(click.option, cls=_Flag)


def parsed_by(parse: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(_context: click.Context, _parameter: click.Parameter, value: Any) -> Any:
        try:
            return None if value is None else parse(value)
        except (Error, OSError, UnicodeError) as error:
            raise click.BadParameter(str(error)) from None

    return callback


def seconds(value: float) -> float:
    if not 0.1 <= value <= 86400:
        raise InvalidArgumentError(f"{value} is not between 0.1 seconds and a day.")
    return value


def _token(_context: click.Context, _parameter: click.Parameter, file: Path | None) -> str | None:
    try:
        text = file.read_text("utf-8-sig") if file else os.environ.get("TELETENSOR_TOKEN") or None
        return None if text is None else clean_token(text)
    except (Error, OSError, UnicodeError) as error:
        raise click.BadParameter(str(error), param_hint=None if file else "TELETENSOR_TOKEN") from None


token_flag = flag(
    "--token-file",
    "token",
    type=FILE,
    callback=_token,
    help="A file with the workers' token. Overrides TELETENSOR_TOKEN.",
)

_CLIENT_TLS_FLAGS = (
    flag("--tls", is_flag=True, help="Use TLS. The other --tls flags imply it."),
    flag(
        "--tls-ca", type=FILE, help="The authorities that sign the workers' certificates.  [default: the public ones]"
    ),
    flag("--tls-cert", type=FILE, help="A certificate chain, for workers that ask for one."),
    flag("--tls-key", type=FILE, help="The certificate's private key."),
    flag("--tls-server-name", metavar="NAME", help="The name in the workers' certificates, if not their host."),
)


def client_tls_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags that `tls_from` takes."""
    for add in reversed(_CLIENT_TLS_FLAGS):
        command = add(command)
    return command


def tls_from(
    tls: bool, tls_ca: Path | None, tls_cert: Path | None, tls_key: Path | None, tls_server_name: str | None
) -> Tls | None:
    files = Tls(ca=tls_ca, cert=tls_cert, key=tls_key, server_name=tls_server_name)
    return files if tls or files != Tls() else None
