"""The frozen model that distillation learns from."""

from dataclasses import replace

from broadloom.checkpoint import open_weights
from broadloom.comm.world import World
from broadloom.config.schema import ModelConfig
from broadloom.engine.engine import Engine
from broadloom.errors import BroadloomError, ConfigError
from broadloom.plan.layout.feasibility import make_grid
from broadloom.spec.architecture import Architecture
from broadloom.spec.huggingface import resolve_architecture
from broadloom.spec.parameters import declare_units
from broadloom.text import Tokenizer, load_tokenizer
from broadloom.training.setup import Setup


def check_teacher(name: str, student: Setup, tokenizer: Tokenizer) -> Architecture:
    try:
        architecture = resolve_architecture(ModelConfig(pretrained=name), None)
        make_grid(student.config.parallel, architecture, student.grid.ranks)
        own = load_tokenizer(ModelConfig(pretrained=name))
    except BroadloomError as error:
        raise ConfigError("distill.teacher", str(error)) from None
    if architecture.vocab_size != student.architecture.vocab_size:
        sizes = f"has {architecture.vocab_size} tokens, and the student {student.architecture.vocab_size}"
        raise ConfigError("distill.teacher", f"{sizes}. Choose a teacher with the student's vocabulary.")
    for token in range(min(own.vocab_size, tokenizer.vocab_size)):
        if (theirs := own.decode([token])) != (ours := tokenizer.decode([token])):
            difference = f"reads token {token} as {theirs!r}, and the student as {ours!r}"
            raise ConfigError("distill.teacher", f"{difference}. Set model.tokenizer to the teacher's.")
    return architecture


def load_teacher(name: str, architecture: Architecture, student: Setup, world: World) -> Engine:
    engine = teacher_engine(name, architecture, student, world)
    engine.load(open_weights(name, architecture, None, world.host))
    return engine


def teacher_engine(name: str, architecture: Architecture, student: Setup, world: World) -> Engine:
    """It has no weights yet. It is split over the ranks as the student is, but never rounded to FP8."""
    config = student.config.model_copy(update={"model": ModelConfig(pretrained=name)})
    units = declare_units(architecture, freeze=("*",))
    setup = replace(student, config=config, architecture=architecture, units=units, recompute_layers=0)
    return (replace(setup, precision="bf16") if student.precision == "fp8" else setup).engine(world)
