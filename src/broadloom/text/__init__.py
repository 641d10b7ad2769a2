"""Tokenizers and chat templates, read from Hugging Face's files without transformers or torch."""

from broadloom.text.examples import Completion, Example, Refusal, encode_examples, encode_preferences
from broadloom.text.loading import load_tokenizer
from broadloom.text.messages import Conversation
from broadloom.text.tokenizer import Tokenizer

__all__ = [
    "Completion",
    "Conversation",
    "Example",
    "Refusal",
    "Tokenizer",
    "encode_examples",
    "encode_preferences",
    "load_tokenizer",
]
