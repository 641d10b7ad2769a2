"""A copy of the repository, in which the pages are followed as a reader would follow them.

Nothing is downloaded: a hub name that is also a folder means the folder, so tiny models lie under those names.
"""

import doctest
import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from tokenizers import ByteLevelBPETokenizer

from broadloom.cli import main
from broadloom.config.keys import other_trainer
from tests import commands
from tests.manual.pages import ROOT, is_marked

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHORTER_EXAMPLES = {
    "examples/demo.yaml": {"training": {"steps": 2}, "optimizer": {"warmup_steps": 1, "decay_steps": 1}},
    "examples/fine-tuning/distill.yaml": {"training": {"steps": 3}},
    "examples/grpo/larger.yaml": {"training": {"steps": 2}, "model": {"lora": {"layers": [2]}}},
}
SHORTER_COMMANDS = {"generate": ["--max-new-tokens", "8"], "recall-data": ["--examples", "10", "--text", "docs/*.md"]}
# A block of YAML may show only the keys that it is about. The others are the page's last whole config's, or these.
REST_OF_A_CONFIG = {
    "output": "runs/fragment",
    "model": {"pretrained": "HuggingFaceTB/SmolLM2-135M"},
    "data": {"train": "README.md"},
    "training": {"steps": 2000},
}
DEFAULT_ADDRESS = "127.0.0.1:8000"


def laid_over(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: laid_over(base.get(key), value) for key, value in changes.items()}


def copy_repository(folder):
    for name in ("docs", "examples", "benchmarks"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("README.md", "Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    for name, changes in SHORTER_EXAMPLES.items():
        (folder / name).write_text(yaml.safe_dump(laid_over(yaml.safe_load((ROOT / name).read_text()), changes)))


def save_hub_models(folder):
    pieces = ByteLevelBPETokenizer()
    texts = [path.read_text() for path in sorted(ROOT.glob("examples/fine-tuning/*.jsonl"))]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces.train_from_iterator(texts, vocab_size=600, special_tokens=special, show_progress=False)
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 3}
    for name, model_type, end, template in [
        ("HuggingFaceTB/SmolLM2-135M", "llama", 0, None),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", 2, CHATML),
        ("openai-community/gpt2", "gpt2", 0, None),
    ]:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            model_type, **sizes, vocab_size=600, bos_token_id=0, eos_token_id=end, tie_word_embeddings=True
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=pieces._tokenizer, eos_token=special[end], chat_template=template
        )
        tokenizer.save_pretrained(folder / name)


class Reader:
    """Follows one page in the current folder. Its Python blocks share their names, and its server lasts to its end."""

    def __init__(self, page, given):
        self.page, self.given = page, given
        self.names = {}
        self.rest = REST_OF_A_CONFIG
        self.address = None
        self.servers = ExitStack()

    def follow(self):
        ways = {"sh": self.shell, "python": self.python, "pycon": self.session, "yaml": self.config, "text": self.text}
        with self.servers:
            for block in self.page.blocks:
                try:
                    assert block.language in ways, f"give the block one of these languages: {', '.join(ways)}"
                    ways[block.language](block)
                except BaseException as error:
                    error.add_note(f"in the block at line {block.line} of {self.page.path}")
                    raise

    def text(self, block):
        assert not re.search(r"(?m)^(\$|>>>|broadloom|python|torchrun|make|pip|import|from) ", block.text), "it is code"

    def config(self, block):
        """A first line such as `# run.yaml` saves the block. `plan` checks it against its model, with no data."""
        settings = yaml.safe_load(block.text)
        if {"output", "data"} <= settings.keys():
            self.rest = settings
        if name := re.match(r"# (\S+\.yaml)\n", block.text):
            Path(name[1]).write_text(block.text)
        if not other_trainer(settings):
            rest = self.rest | {"model": {}} if "architecture" in settings.get("model", {}) else self.rest
            Path("fragment.yaml").write_text(yaml.safe_dump(laid_over(rest, settings)))
            self.broadloom(["plan", "fragment.yaml"])

    def python(self, block):
        if is_marked(block.text.partition("\n")[0]):
            compile(block.text, self.page.path, "exec")
            return
        assert self.address or DEFAULT_ADDRESS not in block.text, "the page has started no server"
        code = "\n" * block.line + block.text.replace(DEFAULT_ADDRESS, self.address or "")
        with self.given(self.page, block) as names:
            self.names.update(names)
            exec(compile(code, self.page.path, "exec"), self.names)

    def session(self, block):
        examples = doctest.DocTestParser().get_doctest(block.text, self.names, self.page.name, None, block.line)
        result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples)
        assert result.attempted and not result.failed, "it prints something else"

    def shell(self, block):
        for command in block.commands():
            if not is_marked(command):
                self.command(command)

    def command(self, line):
        words, target = shlex.split(line, comments=True), None
        if ">" in words:
            *words, _, target = words
        with redirect_stdout(io.StringIO()) as printed:
            match words:
                case ["broadloom", *arguments]:
                    self.broadloom(arguments)
                case ["make", goal]:
                    self.make(goal)
                case ["python", *arguments]:
                    print(subprocess.check_output([sys.executable, *arguments], text=True), end="")
                case ["tail", *_]:
                    subprocess.run(words, check=True)
                case _:
                    raise AssertionError(f"no test runs `{line}`. Add it here, or end it with `# needs a GPU`")
        if target:
            Path(target).write_text(printed.getvalue())

    def make(self, goal):
        """The goal's own `broadloom` commands. Installing and testing are what brought us here."""
        recipe = subprocess.check_output(["make", "--dry-run", goal, "STDLIB=examples/python"], text=True)
        for line in re.findall(r"(?m)^\.venv/bin/(broadloom .*)", recipe):
            self.command(line)

    def broadloom(self, arguments):
        if arguments[0] == "serve":
            server = self.servers.enter_context(commands.start(*arguments, "--port", 0))
            server.wait_until(lambda: "Limits" in server.stderr)
            self.address = re.search(r"http://(\S+)/v1", server.stderr)[1]
        elif arguments[0] == "train" and "--ranks" in arguments:
            commands.run(*arguments)  # ranks can't fork from a process that has used torch
        else:
            with pytest.raises(SystemExit) as ended:
                main(arguments + SHORTER_COMMANDS.get(arguments[0], []))
            assert ended.value.code == 0, f"`broadloom {shlex.join(arguments)}` failed"
