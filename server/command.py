"""`teletensor worker`."""

import contextlib
import gc
import logging
import queue
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from teletensor.common.addresses import Address, parse_address
from teletensor.common.errors import Error, InvalidArgumentError
from teletensor.common.flags import DEFAULT_ADDRESS, FILE, IGNORES_ENVIRONMENT, flag, parsed_by, seconds, token_flag
from teletensor.common.queues import Inbox
from teletensor.common.sizes import DEFAULT_MEMORY_PERCENT, MAX_THREADS, parse_size
from teletensor.common.tls import Tls
from teletensor.server.devices.device import Device, breakage_of, open_devices
from teletensor.server.logs import FORMATS, log_to_stderr
from teletensor.server.memory.process import prepare_to_be_shared, use_threads
from teletensor.server.services.status import VERSION
from teletensor.server.sessions.allowed_peers import AllowedPeers
from teletensor.server.sessions.settings import DEFAULT_CLIENT_TIMEOUT_SECONDS, DEFAULT_LEASE_SECONDS, Settings
from teletensor.server.state.files.data_dir import DataDir
from teletensor.server.supervision import exit_if_a_thread_dies, run_then_exit
from teletensor.server.worker import Worker

log = logging.getLogger("teletensor.worker")

_TICK_SECONDS = 0.25


def _dialable(text: str) -> Address:
    address = parse_address(text)
    if address.host in ("0.0.0.0", "[::]") or not address.port:
        raise InvalidArgumentError(f"{address} can be listened on, but not dialed. Give the address that peers use.")
    return address


def _check_tensorflow_access(listen: Address, token: str | None, tls: Tls | None, insecure: bool) -> None:
    if token is not None:
        raise click.UsageError(
            "TensorFlow's client cannot send a token, so --tensorflow would leave this one without effect. "
            "Unset TELETENSOR_TOKEN and leave out --token-file, or leave out --tensorflow."
        )
    if tls is not None:
        raise click.UsageError("TensorFlow's client cannot use TLS. Leave out the --tls flags, or --tensorflow.")
    if not (listen.is_loopback or insecure):
        raise click.UsageError(
            f"Others can reach {listen}, and TensorFlow's client cannot send a token. Pass --insecure to serve anyone."
        )


class _WorkerCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[IGNORES_ENVIRONMENT] = "--supervised" in args
        with _reporting_to_supervisor(ctx, "--supervised" in args):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _reporting_to_supervisor(ctx, ctx.params["supervised"]):
            return super().invoke(ctx)


@contextlib.contextmanager
def _reporting_to_supervisor(ctx: click.Context, is_supervised: bool) -> Iterator[None]:
    """Prints a usage error on stdout, for the supervising process to raise."""
    try:
        yield
    except click.ClickException as error:
        if is_supervised:
            click.echo(f"refused {error.format_message()}")
            ctx.exit(error.exit_code)
        raise


@click.command("worker", cls=_WorkerCommand)
@flag(
    "--listen",
    default=DEFAULT_ADDRESS,
    show_default=True,
    metavar="HOST:PORT",
    callback=parsed_by(parse_address),
    help="Port 0 takes a free one. Any address but loopback needs a token or --insecure.",
)
@flag(
    "--advertise",
    metavar="HOST:PORT",
    callback=parsed_by(_dialable),
    help="Where other workers reach this one, if not at the address that clients use.",
)
@flag(
    "--device",
    "devices",
    multiple=True,
    default=["cpu"],
    metavar="cpu|cuda:N|torch:cpu",
    callback=parsed_by(lambda texts: [part for text in texts for part in text.replace(",", " ").split() or [text]]),
    help="A device to own; repeat for more.  [default: cpu]",
)
@flag("--tf32", is_flag=True, help="Let GPUs multiply float32 with TF32's shorter mantissa, which is faster.")
@flag(
    "--threads",
    type=click.IntRange(1, MAX_THREADS),
    metavar="N",
    help="How many threads a large kernel uses.  [default: OMP_NUM_THREADS, or the cores that the worker may use]",
)
@token_flag
@flag(
    "--data-dir",
    type=click.Path(exists=True, file_okay=False, readable=False, path_type=Path),
    callback=parsed_by(DataDir),
    help="The folder in which clients may load and save tensors. Without it, they cannot.",
)
@flag(
    "--memory-limit",
    default=f"{DEFAULT_MEMORY_PERCENT}%",
    show_default=True,
    metavar="SIZE",
    callback=parsed_by(parse_size),
    help="The most that all tensors may take: 4G, 512MiB, bytes, or a share of the machine's or container's memory.",
)
@flag("--tls-cert", type=FILE, help="The worker's certificate chain, as PEM. Clients and peers must use TLS.")
@flag("--tls-key", type=FILE, help="The certificate's private key.")
@flag(
    "--tls-ca",
    type=FILE,
    help="The authorities that sign peers' and clients' certificates.  [default: the public ones]",
)
@flag("--tls-require-client-cert", is_flag=True, help="Serve only callers with a certificate from --tls-ca.")
@flag(
    "--allow-peer",
    "allowed_peers",
    multiple=True,
    metavar="HOST[:PORT]|NETWORK",
    callback=parsed_by(AllowedPeers),
    help="Where the worker may fetch tensors from; repeat for more.  [default: wherever a client says]",
)
@flag(
    "--lease",
    default=DEFAULT_LEASE_SECONDS,
    callback=parsed_by(seconds),
    help="How many seconds a session waits for its client after a dropped connection.",
    show_default=True,
    metavar="SECONDS",
)
@flag(
    "--client-timeout",
    default=DEFAULT_CLIENT_TIMEOUT_SECONDS,
    callback=parsed_by(seconds),
    help="After how many seconds the connection of a client that does not answer counts as dropped.",
    show_default=True,
    metavar="SECONDS",
)
@flag(
    "--direct-port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="PORT",
    help="The port of the direct connection, on the host of --listen.  [default: a free one]",
)
@flag("--no-direct", is_flag=True, help="Use gRPC alone, and never the faster direct connection.")
@flag("--no-local-lane", is_flag=True, help="An older name for --no-direct.")
@flag("--pytorch", is_flag=True, help="Also run PyTorch's own operators, for clients' `tele` devices. See SECURITY.md.")
@flag("--tensorflow", is_flag=True, help="Also serve TensorFlow's own clients, which can use neither a token nor TLS.")
@flag(
    "--metrics-port",
    type=click.IntRange(0, 65535),
    metavar="PORT",
    help="Serve Prometheus metrics there, on the host of --listen, to anyone. Port 0 takes a free one.",
)
@flag("--log-format", type=click.Choice(list(FORMATS), case_sensitive=False), default="text", show_default=True)
@flag(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    help="[default: info]",
)
@flag("--insecure", is_flag=True, help="Serve anyone who can reach the port, without a token.")
# For LocalCluster: prints the address on stdout, and stops at the end of stdin, which comes when the parent exits.
@click.option("--supervised", is_flag=True, hidden=True)
def worker_command(
    listen: Address,
    devices: Sequence[str],
    tf32: bool,
    threads: int | None,
    token: str | None,
    data_dir: DataDir | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_ca: Path | None,
    insecure: bool,
    log_format: str,
    log_level: str | None,
    supervised: bool,
    **flags: Any,
) -> None:
    """Run ops for clients on this machine's devices, until SIGTERM or Ctrl-C.

    Each flag can also be an environment variable: --memory-limit is TELETENSOR_MEMORY_LIMIT.
    """
    log_to_stderr((log_level or ("warning" if supervised else "info")).upper(), log_format)
    exit_if_a_thread_dies()
    prepare_to_be_shared(flags["memory_limit"])
    use_threads(threads)
    stop_requests: Inbox[object] = Inbox()  # Unlike an Event, safe in a signal handler.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: stop_requests.put(received))
    try:
        is_mutual = flags["tls_require_client_cert"]
        tls = Tls(ca=tls_ca, cert=tls_cert, key=tls_key) if tls_ca or tls_cert or tls_key or is_mutual else None
        if flags["tensorflow"]:
            _check_tensorflow_access(listen, token, tls, insecure)
        if token is None and not (listen.is_loopback or insecure or is_mutual):
            raise click.UsageError(
                f"Others can reach {listen}. Set a token with TELETENSOR_TOKEN or --token-file, or pass --insecure."
            )
        owned = open_devices(devices, tf32=tf32)
        if flags["pytorch"] and not any(device.accelerator for device in owned):
            raise click.UsageError("--pytorch needs a device that torch runs. Add --device cuda:0 or torch:cpu.")
        settings = Settings(
            listen=listen,
            devices=owned,
            token=token,
            data_dir=data_dir or DataDir(),
            tls=tls,
            owns_process=True,
            **flags,
        )
        worker = Worker(settings)
    except InvalidArgumentError as error:
        raise click.UsageError(str(error)) from None
    except Error as error:
        raise click.ClickException(str(error)) from None

    gc.freeze()  # Otherwise every full collection would walk all the objects that imports made.
    names = ", ".join(device.name.local_name for device in settings.devices)
    guards = ["token required" if token else "no token", "mutual TLS" if is_mutual else "TLS" if tls else "no TLS"]
    guards += ["serving PyTorch"] * settings.pytorch + ["serving TensorFlow"] * settings.tensorflow
    facts = {"event": "listening", "address": str(worker.address), "version": VERSION}
    if worker.direct_address:
        guards.append(f"direct port {worker.direct_address.port}")
        facts["direct_address"] = str(worker.direct_address)
    log.info("Listening on %s with %s, %s", worker.address, names, ", ".join(guards), extra=facts)
    if where := worker.metrics_address:
        log.info("Metrics are at http://%s/metrics", where, extra={"event": "metrics", "address": str(where)})
    if supervised:
        click.echo(f"listening {worker.address}")
        threading.Thread(target=lambda: stop_requests.put(sys.stdin.buffer.read()), daemon=True).start()
    run_then_exit(partial(_serve, worker, settings.devices, stop_requests), worker.stop)


def _serve(worker: Worker, devices: Sequence[Device], stop_requests: Inbox[object]) -> int:
    """Waits until it is time to stop, and returns the exit status."""
    while not (breakage := breakage_of(devices)):
        # The kernel may deliver a signal to another thread. Its handler then runs only once this thread wakes.
        with contextlib.suppress(queue.Empty):
            stop_requests.get_within(_TICK_SECONDS)
            return 0
        worker.tick()
    log.error("Exiting, to be restarted: %s", breakage, extra={"event": "device_broken"})
    return 1
