"""One rank in fp32, against transformers, peft and torch's AdamW run on one document at a time."""

from copy import deepcopy
from fnmatch import fnmatch

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from broadloom.data import IGNORED
from broadloom.model.standalone import Transformer
from broadloom.spec.huggingface import resolve_architecture
from tests.training.harness import (
    ALTERNATING,
    GEMMA2,
    GEMMA3,
    OLMO3,
    PHI3,
    QWEN3_5,
    VOCABULARY,
    YARN,
    LivelyWeights,
    assert_same_tensors,
    make_config,
    rows_for,
    run_alone,
    teacher_config,
)

pytestmark = pytest.mark.slow

LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "wide heads and biases": {"head_dim": 16, "num_key_value_heads": 4, "attention_bias": True, "mlp_bias": True},
    "padding token": {"pad_token_id": int(rows_for(make_config()).documents(0)[0][0][3])},
    "llama3 rope": {"rope_theta": 500.0, "rope_scaling": LLAMA3, "max_position_embeddings": 256},
    "yarn": {"rope_theta": 500.0, "rope_scaling": YARN, "max_position_embeddings": 256},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
    "starcoder2": {"model_type": "starcoder2", "sliding_window": 7, "tie_word_embeddings": True},
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "granite": {"model_type": "granite", "embedding_multiplier": 3.0, "attention_multiplier": 0.2}
    | {"residual_multiplier": 0.22, "logits_scaling": 6.0},
    "ministral": {"model_type": "ministral", "head_dim": 8} | ALTERNATING,
    "ministral3": {"model_type": "ministral3", "head_dim": 8, "max_position_embeddings": 32}
    | {"rope_parameters": YARN | {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.3}},
    "olmo2": {"model_type": "olmo2", "attention_bias": True},
    "olmo3": OLMO3,
    "phi3": PHI3,
    "qwen3.5": QWEN3_5,
    "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": None}
    | {"use_sliding_window": True, "sliding_window": 6},
}


def plain_model(config, seed=0):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**deepcopy(config.model.architecture)), attn_implementation="eager"
    )
    if lora := config.model.lora:
        targets = list(lora.targets) if lora.targets else "all-linear"
        layers = lora.layers and list(lora.layers)
        settings = peft.LoraConfig(
            r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, layers_to_transform=layers
        )
        model = peft.get_peft_model(model, settings)
    weights = LivelyWeights(seed).state_dict(config)
    for name, buffer in model.named_buffers():
        buffer.copy_(weights.pop(name, buffer))
    assert weights.keys() == named(model).keys()
    for name, parameter in named(model).items():
        parameter.data.copy_(weights[name])
        if any(fnmatch(name, pattern) for pattern in config.model.freeze):
            parameter.requires_grad_(False)
    return model


def named(model):
    return {
        name.removeprefix("base_model.model.").replace(".base_layer", "").replace(".default", ""): parameter
        for name, parameter in model.named_parameters()
    }


def target_logits(model, document):
    tokens, labels = map(torch.from_numpy, document)
    return model(tokens[None]).logits[0][labels != IGNORED], labels[labels != IGNORED]


def next_token_loss(config):
    def loss(model, documents):
        logits, labels = map(torch.cat, zip(*(target_logits(model, document) for document in documents), strict=True))
        return {"loss": F.cross_entropy(logits, labels) + config.training.z_loss * logits.logsumexp(1).square().mean()}

    return loss


def plain_steps(model, config, loss_of, steps):
    """Yields each step's metrics and gradients."""
    trained = {name: parameter for name, parameter in named(model).items() if parameter.requires_grad}
    settings, size = config.optimizer, config.training.batch_size
    matrices = {name: p for name, p in trained.items() if settings.name == "muon" and p.ndim > 1 and "layers" in name}
    vectors = {name: p for name, p in trained.items() if p.ndim == 1 or name.endswith("bias")}
    groups = [
        {
            "params": [p for name, p in trained.items() if name not in matrices | vectors],
            "weight_decay": settings.weight_decay,
        },
        {"params": list(vectors.values()), "weight_decay": 0.0},
    ]
    optimizers = [torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps)]
    if matrices:
        optimizers.append(torch.optim.Muon(matrices.values(), settings.lr, adjust_lr_fn="match_rms_adamw"))
    rows = rows_for(config, steps * size - 1)
    for step in range(steps):
        documents = [document for row in range(step * size, (step + 1) * size) for document in rows.documents(row)]
        metrics = loss_of(model, documents)
        model.zero_grad()
        metrics["loss"].backward()
        gradients = {name: parameter.grad.clone() for name, parameter in trained.items()}
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(trained.values(), settings.clip or torch.inf)
        metrics["target_tokens"] = torch.tensor(sum((labels != IGNORED).sum() for _, labels in documents))
        for optimizer in optimizers:
            optimizer.step()
        yield metrics, gradients


def check_steps(config, loss_of=None, steps=2):
    record, model = run_alone(config, steps), plain_model(config)
    for step, (metrics, gradients) in enumerate(plain_steps(model, config, loss_of or next_token_loss(config), steps)):
        assert_same_tensors(record.gradients[step], gradients)
        for name, value in metrics.items():
            assert record.metrics[step][name] == pytest.approx(value.item(), rel=1e-5, abs=1e-6), name
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in record.weights}
    assert_same_tensors(record.weights, buffers | {name: parameter.data for name, parameter in named(model).items()})
    return record, model


@pytest.mark.parametrize("architecture", MODELS.values(), ids=MODELS)
def test_logits(architecture):
    config = make_config(**architecture)
    ours = Transformer(resolve_architecture(config.model, None), LivelyWeights(), torch.device("cpu"), torch.float32)
    tokens = torch.randint(VOCABULARY, (2, 200), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(tokens), plain_model(config)(tokens).logits)


@pytest.mark.parametrize("architecture", MODELS.values(), ids=MODELS)
def test_loss_gradients_and_weights(architecture):
    check_steps(make_config("training.micro_batch_size=2", **architecture))


def test_twenty_steps_of_adamw():
    check_steps(make_config("optimizer.lr=1e-3", tie_word_embeddings=True), steps=20)


def test_muon(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)  # an fp32 run of ours iterates in fp32
    monkeypatch.setattr("broadloom.engine.optim.muon.STACK", 2500)
    check_steps(make_config("optimizer.name=muon"), steps=3)


def test_twenty_steps_at_the_default_epsilon_are_as_exact_as_torchs():
    # Here Adam magnifies the rounding of gradients near zero, so both fp32 runs are measured against one in fp64.
    config = make_config("optimizer.eps=1e-8", "optimizer.lr=1e-3", tie_word_embeddings=True)
    single, double = plain_model(config), plain_model(config).double()
    for model in (single, double):
        list(plain_steps(model, config, next_token_loss(config), 20))

    def error(weights):
        return torch.cat([(weights[name] - exact).flatten() for name, exact in named(double).items()]).abs().mean()

    assert error(run_alone(config, 20).weights) <= 2 * error(named(single))


SETTINGS = {
    "one micro-batch": ["training.micro_batch_size=5"],
    "a micro-batch larger than the batch": ["training.micro_batch_size=8"],
    "waves": ["parallel.breadth=2"],
    "some recomputation": ["training.recompute_layers=2"],
    "all recomputed": ["training.recompute_layers=all"],
    "z-loss": ["training.z_loss=0.01"],
    "no clipping": ["optimizer.clip=null"],
    "answers only": ["objective=sft"],
    "offload": ["optimizer.offload=true"],
    "frozen bottom": ["model.freeze=['model.embed_tokens.*', 'model.layers.0.*']"],
    "frozen middle and head": ["model.freeze=['model.layers.1.*', 'lm_head.*']"],
    "frozen parts of a product": ["model.freeze=['*k_proj.*', '*.0.mlp.gate_proj.*', '*input_layernorm.*']"],
    "only the head": ["model.freeze=['model.embed_tokens.*', 'model.layers.*']"],
    "lora": ["model.lora={rank: 4, alpha: 6}"],
    "lora on some layers": ["model.lora={rank: 3, targets: [v_proj, up_proj], layers: [1]}"],
}


@pytest.mark.parametrize("overrides", SETTINGS.values(), ids=SETTINGS)
def test_settings(overrides, monkeypatch):
    monkeypatch.setattr("broadloom.engine.optim.offload.CHUNK", 1000)
    check_steps(make_config(*overrides))


def test_evaluation_is_the_mean_over_all_targets():
    config = make_config("objective=sft", "training.micro_batch_size=2")
    record, model = check_steps(config)
    documents = [document for row in range(9) for document in rows_for(config).documents(row)]
    assert record.score.loss == pytest.approx(next_token_loss(config)(model, documents)["loss"].item(), rel=1e-5)
    assert record.score.target_tokens == sum((labels != IGNORED).sum() for _, labels in documents)


@pytest.mark.parametrize("overrides", [[], ["model.lora={rank: 4, alpha: 4}"]], ids=["full", "lora"])
def test_dpo(overrides):
    config = make_config("objective=dpo", "dpo.beta=0.3", "training.micro_batch_size=2", *overrides)
    reference = plain_model(config, seed=1).requires_grad_(False)

    def loss(model, documents):
        def log_probabilities(scorer):
            return torch.stack([-F.cross_entropy(*target_logits(scorer, d), reduction="sum") for d in documents])

        gains = log_probabilities(model) - log_probabilities(reference)
        margins = 0.3 * (gains[::2] - gains[1::2])
        return {
            "loss": -F.logsigmoid(margins).mean(),
            "margin": margins.mean(),
            "accuracy": (margins > 0).float().mean(),
        }

    check_steps(config, loss)


def test_distillation():
    config = make_config("objective=distill", "distill={teacher: unused, temperature: 2, label_weight: 0.25}")
    teacher = plain_model(teacher_config(config), seed=1).requires_grad_(False)

    def loss(model, documents):
        student, taught = (
            (torch.cat([target_logits(scorer, d)[0] for d in documents]) / 2).log_softmax(1)
            for scorer in (model, teacher)
        )
        divergence = F.kl_div(student, taught, log_target=True, reduction="batchmean")
        return {"loss": 0.75 * 4 * divergence + 0.25 * next_token_loss(config)(model, documents)["loss"]}

    check_steps(config, loss)
