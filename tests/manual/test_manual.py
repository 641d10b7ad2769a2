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
from broadloom.spec.families import FAMILIES
from tests.manual.checkout import Reader, copy_repository, save_hub_models
from tests.manual.pages import PAGES, ROOT, Page

# Every page may use the README's run, and these use another page's too.
BUILDS_ON = {"checkpoints": "fine-tuning"}
COMMANDS = [line for page in PAGES.values() for line in page.commands()]
MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = torch.arange(16).view(2, 8)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


@contextmanager
def readers_own_script(page, block):
    """The blocks of shard.md are pieces of the reader's script. This is the rest of it."""
    if page.name != "shard":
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
    def follow(name):
        if name != "README":
            follow(BUILDS_ON.get(name, "README"))
        with chdir(folder), pytest.MonkeyPatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            patch.setenv("HF_HUB_OFFLINE", "1")
            patch.setenv("BROADLOOM_CACHE", str(folder / "cache"))
            patch.setenv("GLOO_SOCKET_IFNAME", "lo")
            patch.setattr(machine, "SECONDS", 0.001)
            Reader(PAGES[name], readers_own_script).follow()

    return follow


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if page.blocks])
def test_each_block_runs_or_says_what_it_needs(name, follow):
    follow(name)


@pytest.mark.parametrize(
    ("markdown", "message"),
    [
        ("```sh\nmkdir runs\n```", "no test runs `mkdir runs`"),
        ("```sh\nbroadloom train missing.yaml\n```", "`broadloom train missing.yaml` failed"),
        ("- A list\n\n  ````python\n  assert 0, 'it ran'\n  ````", "it ran"),
        ("```pycon\n>>> 1 + 1\n3\n```", "prints something else"),
        ("```bash\nbroadloom doctor\n```", "one of these languages"),
        ("    broadloom doctor", "one of these languages"),
        ("```text\nbroadloom doctor\n```", "it is code"),
    ],
)
def test_a_block_that_fails_or_would_not_be_run_is_noticed(markdown, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(markdown)
    with pytest.raises(AssertionError, match=message):
        Reader(Page(tmp_path / "page.md"), readers_own_script).follow()


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/grpo/*.yaml")), ids=lambda path: path.name)
def test_the_examples_that_are_not_run_as_they_stand_load(path):
    assert broadloom.load_config(path).grpo.rewards


def test_the_manual_shows_every_command_and_only_options_that_exist():
    program, shown = typer.main.get_command(app), set()
    for line in re.findall(r"(?m)(?:^|-m )broadloom ([a-z].*)", "\n".join(COMMANDS)):
        words, command = shlex.split(line, comments=True), program
        shown.add(words[0])
        while words and hasattr(command, "commands"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        known = {option for parameter in command.params for option in parameter.opts}
        assert command.name == "lm-eval" or set(re.findall(r"--[\w-]+", " ".join(words))) <= known, line
    assert shown == set(program.commands)


def test_the_scripts_that_the_manual_names_exist_with_their_options():
    for line in COMMANDS:
        if script := re.match(r"python (?:-m (\w+(?:\.[a-z_]+)+)|(\S+)\.py)", line):
            source = (ROOT / f"{(script[1] or script[2]).replace('.', '/')}.py").read_text()
            source += (ROOT / "benchmarks/cases.py").read_text() * ("argument_parser(" in source)
            assert all(f'"{option}"' in source for option in re.findall(r"--[\w-]+", line)), line


def test_every_native_family_is_listed():
    assert set(FAMILIES) <= {*PAGES["models"].spans, *PAGES["experts"].spans}


def test_every_benchmark_is_listed_with_what_it_needs():
    scripts = {path.stem for path in ROOT.glob("benchmarks/*.py") if "__main__" in path.read_text()}
    assert set(re.findall(r"(?m)^\| `(\w+)` \| (?:a GPU|a CPU)", PAGES["benchmarks"].text)) == scripts


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_and_extras_exist(page):
    for file, _, anchor in (link.partition("#") for link in page.links if not link.startswith("https:")):
        target = page.path.parent / file if file else page.path
        assert target.exists(), file
        assert not anchor or anchor in PAGES[target.stem].anchors, f"{file}#{anchor}"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"broadloom\[([\w-]+)\]", page.text)) <= set(extras)


def test_the_readme_leads_to_every_page():
    assert {f"docs/{name}.md" for name in PAGES if name != "README"} <= set(PAGES["README"].links)
