"""Every key of a run's YAML file. The docstring under a key is its entry in the config reference."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from broadloom.config.values import (
    CountOrAll,
    FieldPaths,
    FilePath,
    Location,
    SamplePrompt,
    Section,
    named_sources,
    reward_list,
    source_list,
)

Share = Annotated[float, Field(ge=0, lt=1)]
Objective = Literal["pretrain", "sft", "dpo", "distill", "grpo"]
Precision = Literal["fp32", "bf16", "fp8"]
PipelineSchedule = Literal["breadth_first", "depth_first", "1f1b", "gpipe"]
RowFormat = Literal["text", "chat", "sharegpt", "alpaca", "completion", "preference", "tokenised"]


class SparseAttentionConfig(Section):
    block: Literal[16, 32, 64, 128] = 64
    """Tokens in a block of the pattern."""
    local_blocks: PositiveInt = 16
    """Blocks in the window that every head reads, the query's own block included."""
    stride: PositiveInt
    """Beyond the window, a head reads one block in every `stride`."""
    offset: NonNegativeInt = 0
    """Shifts every head's stripe by this many blocks."""
    head_step: NonNegativeInt | None = None
    """Blocks between the stripes of neighbouring KV heads. By default `max(1, stride // kv_heads)`."""
    dense_heads: NonNegativeInt = 0
    """The last KV heads, this many, read the whole past."""
    sink_blocks: NonNegativeInt = 0
    """Every head reads this many blocks at the start of a document."""
    dense_layers: tuple[NonNegativeInt, ...] = ()
    """Layers that keep dense attention, counted from 0."""

    def keeps(self, block: Any, head: int, kv_heads: int) -> Any:
        """Whether a sparse head reads this block, or each of an array of them, from beyond its window."""
        head_step = max(1, self.stride // kv_heads) if self.head_step is None else self.head_step
        return (block < self.sink_blocks) | ((block + head * head_step + self.offset) % self.stride == 0)


class LoraConfig(Section):
    rank: PositiveInt = 16
    """Inner size of each adapter."""
    alpha: PositiveFloat = 32
    """An adapter's output is scaled by `alpha / rank`."""
    rslora: bool = False
    """Scale by `alpha / sqrt(rank)` instead, as rank-stabilised LoRA does."""
    dropout: Share = 0.0
    """Dropout on the adapters' inputs."""
    targets: tuple[str, ...] | None = None
    """Linear layers that get an adapter, such as `q_proj`, or `experts`. By default all but the experts."""
    layers: tuple[NonNegativeInt, ...] | None = None
    """Blocks that get adapters, counted from 0. By default all."""
    train_embeddings: bool = False
    """Also train the embedding and the head in full, as new special tokens need."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank ** (0.5 if self.rslora else 1)


class ModelConfig(Section):
    pretrained: Location | None = None
    """A hub name, a Hugging Face folder or a run folder to start from. Leave it out to start from scratch."""
    architecture: dict[str, Any] = Field(default={})
    """Keys of a Hugging Face `config.json`. With `pretrained`, they override its values."""
    implementation: Literal["auto", "native", "transformers"] = "auto"
    """Whose layers run. `auto` takes the native ones where the model has them, else transformers', and says which."""
    tokenizer: Location | None = None
    """`bytes`, a `tokenizer.json`, a folder or a hub name. By default the pretrained model's, else `bytes`."""
    chat_template: str | None = None
    """A Jinja template, a file that holds one, or a model to take it from. By default the tokenizer's."""
    special_tokens: tuple[str, ...] = ()
    """Tokens to add to the tokenizer. The embedding grows to hold them."""
    freeze: tuple[str, ...] = ()
    """Weights that aren't trained, as patterns over their Hugging Face names, such as `model.layers.0.*`."""
    sparse_attention: SparseAttentionConfig | None = None
    """Use sparsely-sharded attention."""
    lora: LoraConfig | None = None
    """Train low-rank adapters and freeze the rest."""
    adapter: Location | None = None
    """A peft LoRA adapter to go on from, as a folder or a hub name. It gives `lora`, and by default `pretrained`."""
    quantize: Literal["nf4"] | None = None
    """Keep the blocks' frozen matrices in 4 bits. Checkpoints leave them out, and read them from `pretrained` again."""


class FimConfig(Section):
    rate: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of documents that are rewritten."""
    suffix_first: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of those in the order suffix, prefix, middle (SPM). The rest are prefix, suffix, middle (PSM)."""
    tokens: tuple[str, str, str] | None = None
    """The markers before the prefix, the suffix and the middle. By default the tokenizer's own."""


class Source(Section):
    path: Location
    """A file, a folder, a glob, the stem of a Megatron pair, `hf:` and a hub data set's name, or `random`."""
    weight: PositiveFloat | None = None
    """This source's share of the rows, by default 1. With no weights at all, sources mix in proportion to size."""
    name: str | None = None
    """What a validation set is called in the metrics. By default its file name."""
    format: RowFormat | None = None
    """The shape of the records. By default it is detected."""
    fields: dict[str, FieldPaths] = Field(default={})
    """The file's own names for the usual fields, such as `{instruction: question}`. A list joins several texts."""
    ignore: tuple[str, ...] = ()
    """Fields of records or turns that are neither read nor reported as unused."""
    limit: PositiveInt | None = None
    """Take only this many records, from the start."""
    reasoning: Literal["template", "keep", "drop"] | None = None
    """`keep` trains reasoning that the chat template leaves out, `drop` removes all, and `template` leaves it so."""
    quoted: bool | None = None
    """Whether double quotes enclose a table's cells. By default they do, and a TSV that may mean either is refused."""
    fim: FimConfig | None = None
    """Train on this source with fill-in-the-middle."""
    encoding: str = "utf-8"
    """How the files' text is encoded, such as `cp1252` or `utf-16`."""
    split: str | None = None
    """The split of a hub data set, or of a folder that `datasets` or Fast-LLM saved. By default `train`."""
    subset: str | None = None
    """The subset, or configuration, of a hub data set."""


class DataConfig(Section):
    train: Annotated[tuple[Source, ...], BeforeValidator(source_list)] = ()
    """One path or source, or a list of them. It is required, unless Python passes the rows as `train_data`."""
    validation: Annotated[tuple[Source, ...], BeforeValidator(named_sources)] = ()
    """One path or source, a list of them, or a mapping from names to them. Each is scored on its own."""
    validation_share: Share = 0.0
    """Hold out this share of the training documents for validation."""
    sequence_length: Annotated[int, Field(ge=2)] = 1024
    """Tokens in a packed row."""
    too_long: Literal["drop", "truncate"] = "drop"
    """What happens to a fine-tuning example that is longer than a row. `truncate` keeps its start."""
    date: datetime.date | None = None
    """The day that a chat template writes as today's, such as `2025-01-31`. By default the day that the run began."""
    cache: FilePath | None = None
    """The folder for tokenised data. By default `$BROADLOOM_CACHE`, else `~/.cache/broadloom`."""


class TrainingConfig(Section):
    steps: PositiveInt | None = None
    """Length of the run in optimizer steps. Give this or `epochs`."""
    epochs: PositiveFloat | None = None
    """Length of the run in passes over the data."""
    batch_size: PositiveInt = 8
    """Rows in a step, over all ranks, or prompts under `grpo`. Any number works on any layout."""
    micro_batch_size: PositiveInt | None = None
    """Rows that a rank runs at once. It changes speed and memory, never the result."""
    precision: Precision | None = None
    """Precision of the computation. By default `bf16` on a GPU and `fp32` on a CPU."""
    device: Literal["cpu", "cuda"] | None = None
    """By default `cuda` where there is a GPU."""
    recompute_layers: CountOrAll = None
    """Blocks whose activations are worked out again in the backward pass instead of kept: a count, or `all`."""
    recompute_activations: bool | None = None
    """Work the outputs of norms and SwiGLU out again in the backward pass. It costs far less than whole blocks do."""
    offload_inputs: bool | None = None
    """Keep the inputs of recomputed blocks in pinned host memory. By default, only where nothing faster fits."""
    slice_feed_forward: bool | None = None
    """Run the feed-forward part 8,192 tokens at a time, and again for its gradient. By default, as a last resort."""
    keep_gathered: NonNegativeInt | None = None
    """Blocks that each rank keeps gathered under ZeRO-3, which saves traffic. By default as many as fit and pay."""
    cuda_graph: bool | None = None
    """Replay each step's passes as one CUDA graph. By default, where launches would bound a step on one GPU."""
    z_loss: NonNegativeFloat = 0.0
    """Weight of the penalty on the squared log of the softmax's normaliser."""
    balance_loss: NonNegativeFloat | None = None
    """Weight of the loss that evens out the experts' loads. By default the family's from scratch, and else 0."""
    balance_bias_rate: NonNegativeFloat | None = None
    """How far a router's balancing bias moves in a step, where it has one. By default 0.001 from scratch, else 0."""
    evaluate_every: PositiveInt | None = None
    """Steps between validations. There is always one at the end."""
    evaluate_rows: PositiveInt | None = None
    """Score at most this many rows of each validation set. By default all."""
    patience: PositiveInt | None = None
    """Finish the run after this many validations in a row that don't improve on the lowest loss."""
    time_limit_minutes: PositiveFloat | None = None
    """Save and exit after this long. The same command goes on from there."""
    max_skipped_steps: PositiveInt = 5
    """Stop after this many steps in a row whose gradient isn't finite."""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of the blocks' matrices and adapters, and leaves the rest to AdamW."""
    state: Literal["full", "compact"] = "full"
    """`compact` keeps the moments in 8 bits, and a master weight as its bf16 value and a byte of correction."""
    lr: NonNegativeFloat = 3e-4
    """Peak learning rate."""
    betas: tuple[Share, Share] = (0.9, 0.95)
    """AdamW's decay rates for its two moments."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    momentum: Share = 0.95
    """Muon's decay rate for its Nesterov momentum."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled weight decay. It applies to matrices, and not to norms and biases."""
    clip: NonNegativeFloat | None = 1.0
    """Limit on the gradient's global norm. `null` or 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up. `wsd` holds it, then falls linearly over `decay_steps`."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises linearly to its peak."""
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The warm-up as a share of the run, rounded up to whole steps. Give this or `warmup_steps`."""
    decay_steps: PositiveInt | None = None
    """Length of the `wsd` schedule's decay. By default a tenth of the run."""
    min_lr: NonNegativeFloat = 0.0
    """The floor, which a decaying schedule reaches as the run ends."""
    offload: bool = False
    """Keep master weights and moments in pinned host memory, where the device updates them over the bus."""


class ParallelConfig(Section):
    zero: Literal[1, 2, 3] = 3
    """What data-parallel ranks shard: 1 the optimizer's state, 2 also the gradients, 3 also the weights."""
    shard_ranks: PositiveInt | None = None
    """Shard inside groups of this many ranks, and replicate across them. By default one group."""
    reduce_precision: Literal["fp32", "bf16"] = "fp32"
    """Precision in which gradients cross the link."""
    tensor: PositiveInt = 1
    """Ranks that split each matrix, and the tokens between the matrices."""
    pipeline: PositiveInt = 1
    """Ranks that split the layers."""
    context: PositiveInt = 1
    """Ranks that split each row's tokens, and the heads inside attention."""
    expert: PositiveInt = 1
    """Ranks that split each layer's experts. They are carved from the ranks that shard the weights."""
    stages_per_rank: PositiveInt = 1
    """Pipeline stages on each rank, placed in a loop. More stages shrink the bubble."""
    breadth: PositiveInt | None = None
    """Micro-batches in a wave, which share one gather and one reduce. By default 1, and all under a pipeline."""
    schedule: PipelineSchedule = "breadth_first"
    """The order of a pipeline's work."""
    defer_weight_gradients: bool = True
    """Move weight-gradient products into a pipeline's bubble."""
    carveout: NonNegativeInt = 0
    """Multiprocessors that matmuls leave to NCCL. [Set NCCL to match](parallelism.md#room-for-nccl)."""
    timeout_minutes: PositiveFloat = 30
    """How long a collective waits for a missing rank."""


class CheckpointConfig(Section):
    enabled: bool = True
    """`false` saves neither checkpoints nor the final model, for measuring speed."""
    every: PositiveInt = 500
    """Steps between checkpoints. There is always one at the end."""
    keep: PositiveInt = 2
    """How many of the latest checkpoints stay."""
    milestone_every: PositiveInt | None = None
    """Also save at every multiple of this step, and never prune those."""
    keep_best: bool = True
    """Save whenever the validation loss is the lowest yet, and never prune the best checkpoint."""
    export: Literal["last", "best"] = "last"
    """The step that becomes `model/`: the last, or the one with the lowest validation loss."""
    adapter_only: bool = False
    """Under LoRA, leave the frozen weights out of the checkpoints, and export only the adapter."""
    branch_from: FilePath | None = None
    """Start a new run from this checkpoint or run folder, at its step and with its optimizer state."""


class DpoConfig(Section):
    beta: PositiveFloat = 0.1
    """Strength of the pull towards the reference model."""


class DistillConfig(Section):
    teacher: Location
    """A hub name, a Hugging Face folder or a run folder, with the student's vocabulary."""
    temperature: PositiveFloat = 1.0
    """Softens both distributions. The divergence is scaled by its square."""
    label_weight: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Share of the loss that is cross-entropy on the data's own tokens. The rest is the divergence."""


class RewardConfig(Section):
    function: str
    """`number`, `exact`, `pattern`, `length`, or your own, as `file.py:function` or `package.module:function`."""
    weight: float = 1.0
    """A sample's reward is the sum of its scores, each times this."""
    field: str = "answer"
    """For `number` and `exact`, the field of a record that holds the right answer."""
    pattern: str | None = None
    """For `pattern`, a regular expression to find in the completion."""
    tokens: PositiveInt | None = None
    """For `length`, the number of tokens to aim at."""


class GrpoConfig(Section):
    rewards: Annotated[tuple[RewardConfig, ...], BeforeValidator(reward_list)] = ()
    """One reward or a list of them, each a function's name or a mapping. Python may pass them as `rewards`."""
    samples: Annotated[int, Field(ge=2)] = 8
    """Completions of each prompt, which are compared with each other."""
    max_new_tokens: PositiveInt = 256
    """Cut a completion off after this many tokens."""
    temperature: PositiveFloat = 1.0
    """Of the sampling, and so of the probabilities in the loss."""
    chat: bool = False
    """Send each prompt that is plain text as the user's message, through the chat template."""
    updates: PositiveInt = 1
    """Updates of the weights in a step, all on the same samples."""
    clip_low: Share = 0.2
    """A ratio of new to old probability gains nothing from falling below 1 less this."""
    clip_high: NonNegativeFloat | None = None
    """A ratio gains nothing from rising above 1 plus this. By default `clip_low`."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether each token has its own ratio, or shares its sample's geometric mean (GSPO)."""
    scale_rewards: bool = True
    """Divide each advantage by the standard deviation of its group's rewards."""
    beta: NonNegativeFloat = 0.0
    """Weight of the KL divergence from the initial model, or under LoRA from the base model."""
    mask_truncated: bool = False
    """Don't train on samples that were cut off. Their rewards still count in their group."""
    reward_timeout_minutes: PositiveFloat = 10
    """Stop the run if one call of a reward function takes longer."""


class SamplesConfig(Section):
    prompts: Annotated[tuple[SamplePrompt, ...], Field(min_length=1)]
    """Texts to go on from, or lists of messages to answer."""
    chat: bool = False
    """Send each text as the user's message, through the chat template."""
    max_new_tokens: PositiveInt = 64
    """Stop an answer after this many tokens."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy. Above that, every validation uses the same random numbers."""


class LoggingConfig(Section):
    tensorboard: bool = False
    """Write TensorBoard events into the run folder."""
    wandb: str | None = None
    """Log to this Weights & Biases project."""
    profile_steps: tuple[PositiveInt, ...] = ()
    """Write a profiler trace of each of these steps into the run folder."""


class Config(Section):
    output: FilePath
    """The run folder."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights, the order of the data and dropout."""
    objective: Objective = "pretrain"
    """What is trained for."""
    model: ModelConfig
    """The model and its tokenizer."""
    data: DataConfig
    """What to train and validate on."""
    training: TrainingConfig
    """The length of the run and the shape of a step."""
    optimizer: OptimizerConfig = OptimizerConfig()
    """The optimizer and its learning-rate schedule."""
    parallel: ParallelConfig = ParallelConfig()
    """How the work is split over ranks. Ranks that are left over are data-parallel."""
    checkpoint: CheckpointConfig = CheckpointConfig()
    """When checkpoints are saved, and which stay."""
    dpo: DpoConfig = DpoConfig()
    """Settings of `objective: dpo`."""
    distill: DistillConfig | None = None
    """Settings of `objective: distill`."""
    grpo: GrpoConfig = GrpoConfig()
    """Settings of `objective: grpo`."""
    samples: SamplesConfig | None = None
    """Prompts that the model answers at each validation, into `samples.jsonl` and the report."""
    logging: LoggingConfig = LoggingConfig()
    """What is recorded beside `metrics.jsonl`."""

    def changed(self, section: str, **values: Any) -> "Config":
        """A copy with other values in one section. They aren't checked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
