"""Whether a step's passes are replayed as one CUDA graph."""

from broadloom.errors import ConfigError
from broadloom.plan.estimate.hardware import Hardware
from broadloom.plan.estimate.memory import memory_by_rank, usable_bytes
from broadloom.plan.estimate.timing import time_step
from broadloom.plan.job import Job

_LEAST_GAIN = 0.1  # the share of a step in which the device would wait for the host's launches


def uses_graph(job: Job, hardware: Hardware, has_kernels: bool = True) -> bool:
    """As the config says, or else where launches bound the step. Refuses a graph that can't be had."""
    given, obstacle = job.config.training.cuda_graph, _obstacle(job, hardware, has_kernels)
    if given and obstacle:
        raise ConfigError("training.cuda_graph", f"{obstacle}. Remove this key.")
    if given is not None or obstacle:
        return bool(given)
    # A graph keeps its activations' memory to itself, so validation needs room beside it.
    (memory,), step = memory_by_rank(job), time_step(job, hardware)
    has_room = memory.total + memory.activations <= usable_bytes(job, hardware)
    return has_room and step.host_bound > _LEAST_GAIN * step.seconds


def _obstacle(job: Job, hardware: Hardware, has_kernels: bool) -> str | None:
    lora = job.config.model.lora
    needs = {
        "a GPU": hardware.name != "CPU",
        "native layers": job.architecture.is_native,
        "a single rank": job.grid.ranks == 1,
        "training.precision bf16": job.precision == "bf16",
        "the objective pretrain or sft": not (job.objective.second_model or job.objective.samples),
        "a model without experts": not job.architecture.has_experts,
        "LoRA without dropout": not (lora and lora.dropout),
        "optimizer.offload to be off": not job.config.optimizer.offload,
        "training.offload_inputs to be off": not job.offload_inputs,
        "the Triton attention kernels": has_kernels,
    }
    return next((f"needs {need}" for need, met in needs.items() if not met), None)
