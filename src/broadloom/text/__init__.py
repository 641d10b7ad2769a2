"""Tokenizers and chat templates, read from Hugging Face's files without transformers or torch."""

from broadloom.chat.messages import Conversation, Refusal
from broadloom.text.examples import Completion, Example, encode_examples, encode_preferences
from broadloom.text.loading import load_tokenizer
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
