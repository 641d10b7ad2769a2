"""Tiny random models whose weights are large enough for every token of the past to matter."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from broadloom.config.schema import ModelConfig
from broadloom.model.sources.initial import InitialWeights
from broadloom.model.standalone import Transformer
from broadloom.spec.huggingface import resolve_architecture
from broadloom.text import load_tokenizer

SHAPE = {
    "vocab_size": 259,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
}
BYTES = load_tokenizer(ModelConfig())


def tiny_model(sparse=None, device="cpu", dtype=torch.float32, **shape):
    architecture = resolve_architecture(ModelConfig(architecture=SHAPE | shape, sparse_attention=sparse), 259)
    return Transformer(architecture, InitialWeights(0), torch.device(device), dtype)


def save_llama(folder):
    """A Hugging Face folder with the bytes tokenizer. Returns the model as transformers runs it."""
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SHAPE, **BYTES.config_ids(chat=False))).eval()
    model.save_pretrained(folder)
    BYTES.save(folder, chat=False)
    return model
