"""Between the names and shapes that a model computes with, and those that its family's files have."""

import torch

from broadloom.model.sources.expert_files import SplitExperts, StackedExperts
from broadloom.model.sources.pretrained import ConvertedWeights, StoredWeights
from broadloom.spec.architecture import Architecture
from broadloom.spec.units import declare_units, parameters_of


def as_in_the_model(files: StoredWeights, architecture: Architecture) -> StoredWeights:
    if architecture.is_native:
        return StackedExperts(files, architecture)
    return ConvertedWeights(files, architecture.modules.conversion().load)


def as_in_files(weights: StoredWeights, architecture: Architecture) -> tuple[StoredWeights, dict[str, torch.dtype]]:
    """Also gives the type of each buffer, which stays whatever the precision of the weights."""
    buffers = {each.name for each in parameters_of(declare_units(architecture)) if each.role == "buffer"}
    if architecture.is_native:
        return SplitExperts(weights, architecture), dict.fromkeys(buffers, torch.float32)
    files = ConvertedWeights(weights, architecture.modules.conversion().save)
    origins = {name: files.origin(name) for name in files.shapes}
    return files, {name: architecture.modules.stored_type(own) for name, own in origins.items() if own in buffers}
