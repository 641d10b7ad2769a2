"""DPO's reference log-probabilities. The initial weights work them out once, and the run folder keeps them."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from broadloom.checkpoint.files import write_bytes
from broadloom.data.rows import RowSet
from broadloom.training.objectives import ReferencePass
from broadloom.training.task import Task
from broadloom.training.trainer import Trainer

logger = logging.getLogger(__name__)

FORMAT_VERSION = "1"


def reference_table(trainer: Trainer, load_initial_weights: Callable[[], None], resumed: bool, rows: RowSet) -> Tensor:
    """[pairs, 2], for the chosen and the rejected answers. Every rank calls this together."""
    world = trainer.world
    key = hashlib.sha256(f"{rows.fingerprint} {rows.pairs} {trainer.setup.precision}".encode()).hexdigest()[:16]
    path = trainer.config.output / "reference" / f"{key}.safetensors"
    stored = _read(path) if resumed else None  # until its first checkpoint, a run's model may still be changed
    missing = world.host.max(torch.tensor([int(stored is None)]))
    if stored is not None and not missing:
        return stored.to(world.device)
    logger.info(f"Scoring {rows.pairs:,} pairs with the initial weights, which are DPO's reference.")
    load_initial_weights()
    # A pair's entry is the same on all ranks that saw it, and the others leave it at minus infinity.
    table = torch.full((rows.pairs, 2), -torch.inf, dtype=torch.float64, device=world.device)
    trainer.evaluate(Task(rows, ReferencePass(table, world.context)))
    world.everyone.max(table)
    if world.host.rank == 0 and trainer.config.checkpoint.enabled:
        _write(path, table.cpu())
    return table


def _read(path: Path) -> Tensor | None:
    if not path.exists():
        return None
    try:
        with safe_open(path, "pt") as file:
            table = file.get_tensor("log_probabilities")
            if file.metadata() == _metadata(table):
                return table
    except SafetensorError:
        pass
    logger.warning(f"{path} is damaged, so it is worked out again.")
    return None


def _write(path: Path, table: Tensor) -> None:
    path.parent.mkdir(exist_ok=True)
    write_bytes(path, save({"log_probabilities": table}, _metadata(table)))


def _metadata(table: Tensor) -> dict[str, str]:
    return {"format_version": FORMAT_VERSION, "sha256": hashlib.sha256(table.numpy().tobytes()).hexdigest()}
