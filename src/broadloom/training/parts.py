"""What a Python user brings to a run beside its config, and what the run gives back. No torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from broadloom.config.schema import Config
from broadloom.errors import BroadloomError, ConfigError
from broadloom.spec.objectives import OBJECTIVES

if TYPE_CHECKING:
    from torch import Tensor

TokenLoss = Callable[["Tensor", "Tensor"], "Tensor"]


@dataclass(frozen=True)
class TokenObjective:
    loss: TokenLoss

    @property
    def name(self) -> str:
        return getattr(self.loss, "__qualname__", type(self.loss).__name__)


def token_objective(loss: TokenLoss) -> TokenObjective:
    """An objective for `train`, from `loss(logits [n, vocabulary], labels [n])`, which gives a loss for each token.

    It sees a chunk of tokens at a time, in fp32, so each token's loss must depend on that token alone. The run
    minimises the mean over a step's target tokens.
    """
    if not callable(loss):
        raise BroadloomError(f"token_objective takes a function of logits and labels, not {loss!r:.80}.")
    return TokenObjective(loss)


@dataclass(frozen=True)
class Event:
    """What a callback is given after a step, on every rank."""

    step: int
    metrics: dict[str, float]  # as in metrics.jsonl
    stop: Callable[[], None]  # saves after this step and ends the run on all ranks; the same call resumes it


@dataclass(frozen=True)
class Result:
    step: int  # the last one that was taken
    metrics: dict[str, float | None]  # that step's line of metrics.jsonl
    model_path: Path | None  # None if the run stopped before its end, or saves nothing


@dataclass(frozen=True)
class Parts:
    model: Any = None
    objective: TokenObjective | None = None
    callbacks: Sequence[Callable[[Event], object]] = ()
    train_data: Any = None
    validation_data: Any = None
    rewards: Sequence[Any] = ()  # as they were given, and after `with_rewards` each a `Reward`

    def __post_init__(self) -> None:
        if not isinstance(self.objective, TokenObjective | None):
            raise BroadloomError("objective= takes the name of an objective, or broadloom.token_objective(function).")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise BroadloomError("callbacks= takes a list of functions, each of which is called with an event.")

    def with_rewards(self, config: Config) -> "Parts":
        """This runs the files of rewards that the config names, so it is only for a run that the user asked for."""
        if OBJECTIVES[config.objective].rows == "prompts":
            from broadloom.training.rewards import load_rewards  # which brings in the data readers

            return replace(self, rewards=load_rewards(config.grpo, self.rewards))
        if self.rewards:
            raise ConfigError("objective", f"{config.objective} has no use for rewards=. Use grpo.")
        return self

    def applied_to(self, config: Config) -> Config:
        """The config with what follows from these parts. Refuses what they can't be combined with."""
        if self.objective:
            config = _for_own_loss(config)
        origin, named = getattr(self.model, "name_or_path", None), config.model.pretrained or config.model.tokenizer
        if origin and not named and (not Path(origin).exists() or (Path(origin) / "tokenizer.json").exists()):
            config = config.changed("model", tokenizer=origin)
        return config


NO_PARTS = Parts()


def _for_own_loss(config: Config) -> Config:
    if (spec := OBJECTIVES[config.objective]).second_model or spec.rows == "prompts":
        raise ConfigError(
            "objective", f"{config.objective} has a loss of its own. With objective=, use pretrain or sft."
        )
    if config.training.z_loss:
        raise ConfigError("training.z_loss", "isn't added to a loss of your own. Put it in that function.")
    if config.parallel.tensor > 1:
        raise ConfigError("parallel.tensor", "splits the logits, and a loss of your own needs them whole. Remove it.")
    # The function may make the host wait for the device, which a CUDA graph can't hold.
    return config.changed("training", cuda_graph=bool(config.training.cuda_graph))
