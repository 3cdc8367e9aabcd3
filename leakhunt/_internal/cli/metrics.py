"""`--metrics-port`, for each command that soaks."""

import contextlib

import click

from leakhunt._internal.errors import UsageError
from leakhunt._internal.integrations.prometheus.server import Address, parse_address, serve_metrics
from leakhunt._internal.session.listener import Listener

_ADDRESS = "leakhunt.metrics"


def _remember(context: click.Context, _option: click.Parameter, text: str | None) -> None:
    try:
        context.meta[_ADDRESS] = None if text is None else parse_address(text)
    except UsageError as error:
        raise UsageError(f"--metrics-port: {error}") from None


# It shapes no soak, so it is kept out of the options that a command passes on.
metrics_option = click.option(
    "--metrics-port",
    metavar="[HOST:]PORT",
    expose_value=False,
    callback=_remember,
    help="Serve metrics for Prometheus while it runs. The host is 127.0.0.1 unless given.",
)


def metrics_address() -> Address | None:
    address: Address | None = click.get_current_context().meta.get(_ADDRESS)
    return address


def with_metrics(listener: Listener) -> contextlib.AbstractContextManager[Listener]:
    address = metrics_address()
    return serve_metrics(address, listener) if address else contextlib.nullcontext(listener)
