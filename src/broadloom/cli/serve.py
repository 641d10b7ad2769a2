"""`broadloom serve`."""

import ipaddress
import logging
import socket
from typing import Annotated

import typer

from broadloom.cli.arguments import Device, ModelName, Precision, require_extra
from broadloom.errors import BroadloomError

logger = logging.getLogger(__name__)

BATCH_SIZES = {"cuda": 256, "cpu": 32}


def serve(
    model: ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="BROADLOOM_API_KEY", help="The key that clients must send.")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Samples that run at once: by default 256 on a GPU and 32 on a CPU.")
    ] = None,
    queue: Annotated[int, typer.Option(min=0, help="Samples that may wait besides.")] = 1024,
    max_body_mib: Annotated[int, typer.Option(min=1, help="The size of the largest request.")] = 4,
    cache_gib: Annotated[
        float | None, typer.Option(min=0.001, max=1e6, help="The most KV cache. By default most of the free memory.")
    ] = None,
    device: Device = None,
    precision: Precision = None,
) -> None:
    """Answer OpenAI's completion and chat requests with a model."""
    require_extra("serve", "starlette", "uvicorn")
    if api_key is not None and not (api_key.isascii() and api_key.split() == [api_key]):
        raise BroadloomError("The API key must be ASCII, with no spaces, and not empty.")
    with _listen(host, port) as listener:  # first, so that a port in use shows before a model has loaded
        from broadloom.serving.loading import load_generator
        from broadloom.serving.server import Limits, Server

        generator = load_generator(model, device, precision)
        if cache_gib and not generator.model.architecture.is_native:
            raise BroadloomError("--cache-gib can't limit a model on transformers' own layers. Use --batch-size.")
        rows = batch_size or BATCH_SIZES[generator.model.device.type]
        limits = Limits(rows, queue, max_body_mib * 2**20, int(cache_gib * 2**30) if cache_gib else None)
        address, port = listener.getsockname()[:2]
        if not api_key and not ipaddress.ip_address(address).is_loopback:
            logger.warning(
                "Anyone who can reach this machine can use the model. Set BROADLOOM_API_KEY to require a key."
            )
        logger.info(
            f"Serving {model} at http://{f'[{address}]' if ':' in address else address}:{port}/v1\n"
            f"Limits: a context of {generator.max_positions:,} tokens, bodies of {max_body_mib} MiB, "
            f"{rows:,} samples at once and {queue:,} waiting."
        )
        Server(generator, model, limits, api_key).web_server().run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        raise BroadloomError(
            f"Can't listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
