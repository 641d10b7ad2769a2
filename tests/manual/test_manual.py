"""The manual must be true: its blocks run, and what its prose names exists."""

import re
import shlex
import tomllib
from contextlib import chdir, contextmanager
from functools import cache

import pytest
import torch
import torch.distributed as dist
import transformers
import typer
from torch.distributed.fsdp import MixedPrecisionPolicy

import broadloom
from broadloom.cli import app
from broadloom.doctor import machine
from tests.manual.checkout import Reader, copy_repository, save_hub_models
from tests.manual.pages import PAGES, ROOT, blocks, headings, prose

# Every page may use the README's run, and these use another page's too.
BUILDS_ON = {"checkpoints": ["fine-tuning"]}
MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = torch.arange(16).view(2, 8)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


@contextmanager
def readers_own_script(block):
    """The blocks of shard.md are pieces of the reader's script. This is the rest of it."""
    if block.page != "shard":
        yield {}
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    names = {"broadloom": broadloom, "torch": torch, "model": model, "device": "cpu", "batches_of_this_rank": [BATCH]}
    names |= {"folder": MODEL, **{name: getattr(transformers, name) for name in ("AutoConfig", "AutoModelForCausalLM")}}
    if "save_sharded" in block.text:
        optimizer = torch.optim.AdamW(broadloom.shard(model).parameters())
        names |= {"optimizer": optimizer, "step": 0, "scheduler": torch.optim.lr_scheduler.LinearLR(optimizer)}
    if "Trainer" in block.text:
        import trl

        arguments = transformers.TrainingArguments("runs/trainer", use_cpu=True, max_steps=1, disable_tqdm=True)
        names |= {"trl": trl, "arguments": arguments, "rows": [{"input_ids": row, "labels": row} for row in TOKENS]}
    if "fully_shard" not in block.text:
        yield names
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield names | {"model": model.model, "policy": MixedPrecisionPolicy(torch.bfloat16)}
        model.model(TOKENS).last_hidden_state.sum().backward()
    finally:
        dist.destroy_process_group()


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    copy_repository(folder)
    save_hub_models(folder)

    @cache
    def follow(page):
        for earlier in ["README", *BUILDS_ON.get(page, [])] * (page != "README"):
            follow(earlier)
        with chdir(folder), pytest.MonkeyPatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            patch.setattr(machine, "SECONDS", 0.001)
            Reader(page, readers_own_script).follow()

    return follow


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))])
def test_each_block_runs_or_says_what_it_needs(page, follow):
    follow(page)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/grpo/*.yaml")), ids=lambda path: path.name)
def test_the_examples_that_are_not_run_as_they_stand_load(path):
    assert broadloom.load_config(path).grpo.rewards


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_that_are_not_run_exist_with_their_options(page):
    lines = [line for block in blocks(page) if block.language == "sh" for line in block.commands()]
    for line in lines + re.findall(r"`([^`]+)`", prose(PAGES[page].read_text())):
        if ours := re.search(r"(?:^|-m )broadloom ([a-z].*)", line, re.DOTALL):
            words, command = shlex.split(ours[1], comments=True), typer.main.get_command(app)
            while words and hasattr(command, "commands"):
                assert words[0] in command.commands, line
                command = command.commands[words.pop(0)]
            known = {option for parameter in command.params for option in parameter.opts}
            assert command.name == "lm-eval" or set(re.findall(r"--[\w-]+", " ".join(words))) <= known, line
        elif script := re.match(r"python (?:-m (\w+(?:\.\w+)+)|(\S+)\.py)", line):
            source = (ROOT / f"{(script[1] or script[2]).replace('.', '/')}.py").read_text()
            source += (ROOT / "benchmarks/cases.py").read_text() * ("argument_parser(" in source)
            assert all(f'"{option}"' in source for option in re.findall(r"--[\w-]+", line)), line


@pytest.mark.parametrize("page", PAGES)
def test_links_and_extras_exist(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(text)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            anchors = [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings(target.read_text())
            ]
            assert anchor in anchors, f"{file}#{anchor}"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"broadloom\[([\w-]+)\]", text)) <= set(extras)
