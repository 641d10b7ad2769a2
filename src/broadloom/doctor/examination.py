"""Runs every check and measurement on every rank, and says what is wrong."""

import logging
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from broadloom.comm.agreement import exchange, on_every_rank, on_first_rank, unhurried
from broadloom.comm.connect import Connection, connect
from broadloom.comm.network import node_name
from broadloom.config.schema import Config
from broadloom.doctor import links, machine
from broadloom.doctor.kernels import Verdict, check_kernels
from broadloom.model.precision import default_precision
from broadloom.ops import cards
from broadloom.training.devices import device_name, memory_bytes
from broadloom.training.launch.preflight import require_same_start, require_shared
from broadloom.training.startup.inputs import Inputs
from broadloom.training.startup.notices import announce

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
SLOW = 0.75  # of the usual rank's rate; sound cards of one kind differ by about a tenth
RATES = {
    "matmul_tflops": ("matrix products", "TFLOP/s"),
    "memory_gbs": ("memory", "GB/s"),
    "host_gbs": ("the host's bus", "GB/s"),
    "host_passes": ("the host's launches", "passes/s"),
    "node_link_gbs": ("the links in a node", "GB/s"),
    "network_gbs": ("the network", "GB/s"),
}


@dataclass(frozen=True)
class Rank:
    node: str
    device: str
    memory_gib: float
    kernels: dict[str, str]  # which ones it takes, and why
    verdicts: list[Verdict]
    rates: dict[str, float]


@dataclass(frozen=True)
class Findings:
    ranks: list[Rank]
    usual: dict[str, float]  # each rate's median over the ranks
    job: dict[str, float]  # what all ranks do together
    checked: list[str]
    problems: list[str]
    format_version: int = FORMAT_VERSION


def examine(config: Config | None) -> Findings | None:
    """Every rank calls this together. The first gets the findings. What would stop a run raises, as it does there."""
    with connect(config.training.device if config else None) as connection:
        host, device = connection.host, connection.device
        folder = Path(on_first_rank(host, lambda: str(_nearest_folder(config.output if config else Path()))))
        checked = _check_inputs(config, connection, folder)
        logger.info("Measuring.")
        rates, job = _measure(connection, folder)
        with unhurried(host):
            verdicts = _check_kernels(device)
        own = Rank(node_name(), device_name(device), memory_bytes(device) / 2**30, _choices(device), verdicts, rates)
        gathered = exchange(host, asdict(own))
    ranks = [Rank(**one | {"verdicts": [Verdict(**verdict) for verdict in one["verdicts"]]}) for one in gathered]
    usual = {name: statistics.median_high(seen) for name in RATES if (seen := _rates(ranks, name))}
    return Findings(ranks, usual, job, checked, list(_problems(ranks, usual))) if host.rank == 0 else None


def _nearest_folder(output: Path) -> Path:
    return next(folder for folder in (output, *output.parents) if folder.is_dir())


def _check_inputs(config: Config | None, connection: Connection, folder: Path) -> list[str]:
    """The checks that every run starts with. Returns what was found to hold."""
    several = connection.host.size > 1
    if config is None:
        require_same_start(connection.host, None)
        return ["All ranks have the same versions. Give a config to compare their inputs and disks too."] * several
    inputs = Inputs(config, connection)
    require_shared(connection.host, folder)
    data = inputs.prepare()
    announce(inputs.job, connection.device, data.steps(config.training.batch_size), data.rows_per_epoch)
    agreement = "All ranks have the same versions, config, data and weights, and share the output's disk."
    return ["The config's model and data can be read, and its layout works."] + [agreement] * several


def _measure(connection: Connection, folder: Path) -> tuple[dict[str, float], dict[str, float]]:
    """This rank's rates, and the job's."""
    host, device = connection.host, connection.device
    rates: dict[str, float | None] = {}
    for measure in (machine.matmul_tflops, machine.memory_gbs, machine.host_gbs, machine.host_passes):
        exchange(host, None)  # so that all start together
        rates[measure.__name__] = measure(device)
    job = {"disk_gbs": sum(on_every_rank(host, lambda: machine.disk_gbs(folder)))}
    if host.size > 1:
        names = exchange(host, node_name())
        nodes = [[rank for rank, name in enumerate(names) if name == node] for node in dict.fromkeys(names)]
        job |= {"latency_us": links.latency_us(connection), **links.ring_gbs(connection.everyone, device)}
        if len(nodes) == 1:
            rates["node_link_gbs"] = job["all_gather_gbs"]
        else:
            rates["node_link_gbs"] = links.node_link_gbs(connection, nodes)
            rates["network_gbs"] = links.network_gbs(connection, nodes)
    return {name: rate for name, rate in rates.items() if rate is not None}, job


def _check_kernels(device: torch.device) -> list[Verdict]:
    if cards.why_no_kernels(device):
        return []
    logger.info("Compiling the kernels, and checking each against its reference.")
    return check_kernels(device)


def _choices(device: torch.device) -> dict[str, str]:
    def unless(reason: str | None) -> str:
        return f"no, because {reason}" if reason else "yes"

    none = cards.why_no_kernels(device)
    return {
        "Default precision": default_precision(device),
        "Triton kernels": unless(none),
        "Hopper's own kernels": unless(none or cards.why_not_hopper(device)),
        "FP8": unless(None if cards.has_float8(device) else "it needs an NVIDIA card of compute capability 8.9"),
    }


def _rates(ranks: list[Rank], name: str) -> list[float]:
    return [rank.rates[name] for rank in ranks if name in rank.rates]


def _problems(ranks: list[Rank], usual: dict[str, float]) -> Iterator[str]:
    for number, rank in enumerate(ranks):
        who = f"Rank {number} on {rank.node}"
        for verdict in rank.verdicts:
            if verdict.problem:
                remedy = f"To train without it, set {cards.VARIABLE} to portable, or else to torch."
                yield f"{who}: the kernel for {verdict.name} {verdict.problem}. {remedy}"
        if (rank.device, rank.kernels) != (ranks[0].device, ranks[0].kernels):
            yield f"{who} has another device or other kernels than rank 0: {rank.device}, {rank.kernels}."
        for name, rate in rank.rates.items():
            if rate < SLOW * usual[name]:
                label, unit = RATES[name]
                yield f"{who} is slow in {label}: {rate:.4g} {unit}, where the others reach {usual[name]:.4g}."
