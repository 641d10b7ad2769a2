"""Small tokenizer folders, as a model would ship them."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from broadloom.config.schema import ModelConfig
from broadloom.text import load_tokenizer

TEMPLATES = Path(__file__).parent / "templates"
MARKERS = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]", "[/INST]", "[TOOL_CALLS]"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"),
]


def train_tokenizer(markers=MARKERS, frame="<s> $A"):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=markers,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["the user asks the assistant\n\nand the answer is yes, it is four"] * 2, trainer)
    if frame:
        framing = processors.TemplateProcessing(single=frame, special_tokens=[("<s>", 0), ("</s>", 1)])
        tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), framing])
    return tokenizer


def write_folder(folder, tokenizer=None, template=None, stops=(), **settings):
    """`template` is the name of a file in templates/, or a template itself."""
    tokenizer = tokenizer or train_tokenizer()
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | settings
    if template:
        settings["chat_template"] = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if stops:
        (folder / "generation_config.json").write_text(
            json.dumps({"eos_token_id": [*map(tokenizer.token_to_id, stops)]})
        )
    return folder


def load(name, **settings):
    return load_tokenizer(ModelConfig(tokenizer=str(name), **settings))
