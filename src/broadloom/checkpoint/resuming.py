"""Whether a run may go on from a checkpoint, as its own or as a branch, and what it then tells the user."""

import logging
from dataclasses import replace
from pathlib import Path

from broadloom.checkpoint.changes import Changes
from broadloom.checkpoint.manifest import DamageError, RunSettings, read_manifest
from broadloom.checkpoint.reading import Checkpoint, is_checkpoint
from broadloom.config.hub import checkpoint_folders, described_in, holds_model
from broadloom.config.schema import Config, ModelConfig
from broadloom.errors import BroadloomError, ConfigError
from broadloom.spec.objectives import objective_of
from broadloom.text import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

NEW_RUN = "For a new run, give another output folder."
BRANCH = "checkpoint.branch_from"


def with_saved_description(config: Config) -> Config:
    """Where the run's model or tokenizer is gone, its checkpoint stands in. That has config.json and the tokenizer."""
    if (saved := described_in(config.output)) is None:
        return config
    try:
        manifest = read_manifest(saved)
    except DamageError:
        return config
    before = manifest.setup.model
    names = {key: getattr(config.model, key) for key in ("pretrained", "tokenizer")}
    gone = {key: name for key, name in names.items() if name and name == before.get(key) and not holds_model(name)}
    if "pretrained" in gone and manifest.borrows:
        problem = f"{gone['pretrained']} can't be found, and this run's checkpoints leave their frozen weights to it."
        raise ConfigError("model.pretrained", f"{problem} Give the place where that model is now.")
    for name in set(gone.values()):
        logger.info(f"{name} can't be found any more, so the run takes what it needs from {saved}.")
    return config.changed("model", **dict.fromkeys(gone, str(saved)))


def tokenizer_of(config: Config) -> Tokenizer:
    """The config's, unless the run began before tokens that only tokenizer_config.json declares were read."""
    tokenizer = load_tokenizer(config.model)
    if not tokenizer.is_extended or (saved := described_in(config.output)) is None:
        return tokenizer
    as_written = load_tokenizer(config.model, declared=False)
    began_with = load_tokenizer(ModelConfig(tokenizer=str(saved)), declared=False).vocab_size
    if not as_written.vocab_size == began_with < tokenizer.vocab_size:
        return tokenizer
    logger.warning("This run began without the tokens that only tokenizer_config.json declares, and goes on without.")
    return as_written


def check_resuming(config: Config, start: Checkpoint, changes: Changes, read_anew: bool) -> None:
    goes_on = read_anew and "data.train" in changes.contents and _same_sources(config, start.manifest.setup)
    if goes_on:
        changes = replace(changes, contents={key: why for key, why in changes.contents.items() if key != "data.train"})
    if refused := changes.against_resuming():
        raise BroadloomError(
            f"{config.output} holds a run with other settings, so it can't go on:{_listed(refused)}\n"
            f"Put them back. {NEW_RUN} With checkpoint.branch_from or model.pretrained, it can start from this one."
        )
    branch = config.checkpoint.branch_from
    if branch and BRANCH in changes.settings and not _is_moved_origin(branch, start.manifest.setup):
        raise ConfigError(BRANCH, f"{config.output} has checkpoints of its own already. Remove this key. {NEW_RUN}")
    if goes_on:
        logger.warning(
            "This run began under an older release, which read some of its records differently, so its training rows "
            f"have changed. It goes on from step {start.manifest.step} with the new rows, and may repeat or miss some "
            "in this epoch. `broadloom inspect` shows them."
        )


def _same_sources(config: Config, old: RunSettings) -> bool:
    """In all the keys that the older release knew."""
    now = config.model_dump(mode="json")
    before, after = old.config["data"]["train"], now["data"]["train"]
    pairs = [(old.config["model"], now["model"], ["chat_template", "tokenizer", "special_tokens"])]
    pairs += [(old.config["data"], now["data"], ["validation_share", "too_long"])]
    pairs += [(one, other, list(one)) for one, other in zip(before, after, strict=False)]
    return len(before) == len(after) and all(
        one.get(key) == other.get(key) for one, other, keys in pairs for key in keys
    )


def _is_moved_origin(branch: Path, old: RunSettings) -> bool:
    if BRANCH not in old.fingerprints:  # it is no branch, or is from before origins were recorded
        origin = old.config.get("checkpoint", {}).get("branch_from")
        return bool(origin) and not Path(origin).exists()
    folders = [branch] if is_checkpoint(branch) else checkpoint_folders(branch).values()
    return any(read_manifest(folder).fingerprint == old.fingerprints[BRANCH] for folder in folders)


def check_branching(config: Config, start: Checkpoint, changes: Changes, steps: int) -> None:
    if refused := changes.against_branching():
        raise ConfigError(
            BRANCH,
            f"the state in {start.folder} doesn't fit this model:{_listed(refused)}\n"
            "To take only its weights, give it as model.pretrained.",
        )
    other_start = "objective" in changes.settings or "model.pretrained" in changes.contents
    if objective_of(config).second_model == "reference" and other_start:
        name = config.objective.upper()
        raise ConfigError(
            BRANCH,
            f"a {name} branch needs a {name} run with the same model.pretrained, since that is its reference. "
            f"To start {name} from {start.folder}, give it as model.pretrained.",
        )
    if start.manifest.step >= steps:
        raise ConfigError(
            BRANCH,
            f"{start.folder} is at step {start.manifest.step}, and a branch counts on from there, but this run ends at "
            f"step {steps}. Raise training.steps.",
        )


def report_finished(config: Config, start: Checkpoint, changes: Changes, steps: int) -> None:
    step = start.manifest.step
    remedy = "Lengthen it" if step >= steps else "Raise training.patience"
    logger.info(f"The run in {config.output} is already finished, at step {step}. {remedy} to go on.")
    if idle := changes.summary(without=("checkpoint.export",)):
        logger.warning(f"No step is taken, so this has no effect: {idle}. {NEW_RUN}")


def report_changes(config: Config, start: Checkpoint, changes: Changes, steps: int) -> None:
    if changed := changes.summary():
        logger.info("Changed since that checkpoint: %s.", changed)
    before, schedule = start.manifest.setup.steps, config.optimizer.schedule
    if before != steps and schedule != "constant":
        effect = "stretches" if steps > before else "shortens"
        logger.warning(
            f"The run now has {steps} steps instead of {before}. That {effect} the {schedule} schedule, "
            "so the learning rate jumps to its place on the new curve."
        )


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
