"""A config with every choice made: the grid, the precision, the micro-batch and the recomputation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

import torch

from broadloom.attention import attention_backend
from broadloom.comm.connect import Connection
from broadloom.comm.world import World, form_world
from broadloom.config.schema import Config, Precision
from broadloom.engine.engine import Engine
from broadloom.engine.pinned import host_memory_per_rank
from broadloom.errors import BroadloomError, ConfigError
from broadloom.model.precision import DTYPES, default_precision
from broadloom.ops.float8 import MULTIPLE
from broadloom.plan.choice import Choice, choose, out_of_memory_advice
from broadloom.plan.estimate.graph import uses_graph
from broadloom.plan.estimate.hardware import Hardware, hardware_of
from broadloom.plan.job import Job
from broadloom.plan.layout.buffers import lay_out
from broadloom.plan.layout.feasibility import make_grid
from broadloom.plan.layout.grid import Grid
from broadloom.plan.layout.placement import place
from broadloom.spec.architecture import Architecture
from broadloom.spec.parameters import Unit, declare_units


@dataclass(frozen=True)
class Setup:
    config: Config
    architecture: Architecture
    units: tuple[Unit, ...]
    grid: Grid
    hardware: Hardware
    precision: Precision
    micro_batch_size: int
    recompute_layers: int
    recompute_activations: bool
    cuda_graph: bool

    @property
    def choice(self) -> Choice:
        return Choice(self.micro_batch_size, self.recompute_layers, self.recompute_activations)

    @property
    def job(self) -> Job:
        """The run as the planner sees it."""
        return replace(Job.of(self.config, self.architecture, self.grid, self.precision), **self.choice._asdict())

    def world(self, connection: Connection) -> World:
        """Every rank calls this together."""
        kv_heads, timeout = self.architecture.kv_heads, self.config.parallel.timeout_minutes
        return form_world(connection.device, connection.everyone, connection.host, self.grid, kv_heads, timeout)

    def engine(self, world: World) -> Engine:
        config, architecture = self.config, self.architecture
        length = config.data.sequence_length
        placement = place(architecture, self.units, config.parallel, self.grid, length, self.recompute_layers)
        return Engine(
            architecture,
            self.units,
            placement,
            config.parallel,
            world,
            DTYPES[self.precision],
            config.model.lora,
            float8=self.precision == "fp8",
            recompute_activations=self.recompute_activations,
        )


def make_setup(config: Config, architecture: Architecture, connection: Connection) -> Setup:
    """Refuses what can't run. Every rank calls this together, and gets the same answer."""
    device = connection.device
    grid = make_grid(config.parallel, architecture, connection.everyone.size)
    units = declare_units(architecture, config.model.lora, config.model.freeze)
    if not any(unit.trained for unit in units):
        raise ConfigError("model.freeze", "leaves no weight to train. Remove a pattern.")
    precision = config.training.precision or default_precision(device)
    if precision == "fp8":
        _check_float8(config, units, grid, device)
    least_memory = -int(connection.host.max(torch.tensor([-memory_bytes(device)])))
    job, hardware = Job.of(config, architecture, grid, precision), hardware_of(device_name(device), least_memory)
    choice = choose(job, hardware)
    head = torch.empty(1, 1, architecture.head_dim, dtype=torch.bfloat16, device=device)
    has_kernels = attention_backend(head, cu_seqlens=head.new_zeros(2, dtype=torch.int32)) == "triton"
    graph = uses_graph(replace(job, **choice._asdict()), hardware, has_kernels)
    return Setup(config, architecture, units, grid, hardware, precision, *choice, graph)


@contextmanager
def naming_what_fits(setup: Setup, device: torch.device) -> Iterator[None]:
    """Turns running out of device memory into settings that would fit."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        advice = out_of_memory_advice(setup.job, hardware_of(device_name(device), memory_bytes(device)))
        raise BroadloomError(f"{str(error).partition(' Including')[0]}\n{advice}") from None


def has_float8(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.version.cuda) and torch.cuda.get_device_capability(device) >= (8, 9)


def _check_float8(config: Config, units: tuple[Unit, ...], grid: Grid, device: torch.device) -> None:
    def refuse(reason: str) -> NoReturn:
        raise ConfigError("training.precision", f"fp8 {reason}. Use bf16.")

    if config.model.lora:
        refuse("can't be combined with model.lora")
    block = lay_out(units[1], tensor_ranks=grid.tensor)
    for entry in block.trained.entries + block.frozen.entries:
        if len(entry.shape) == 2 and any(side % MULTIPLE for side in entry.shape):
            refuse(f"needs multiples of {MULTIPLE}, but a rank's share of {entry.parameter.name} is {entry.shape}")
    if not has_float8(device):
        refuse(f"needs an NVIDIA GPU of compute capability 8.9 or later, and this device is {device_name(device)}")


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return host_memory_per_rank()
