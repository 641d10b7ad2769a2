"""Train three tiny models to find a pass key up to 32k tokens back, and test them on unseen keys and text.

    python examples/recall/run.py [FOLDER]

Each model is a chain of runs at growing lengths. The three share one GPU, and the same command resumes them.
"""

import argparse
import contextlib
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import broadloom
from broadloom.cli.recall import recall, recall_data
from broadloom.terminal import show_log

CONFIG = Path(__file__).with_name("recall.yaml")
WINDOW = "block: 64, local_blocks: 2"
PATTERNS = {
    "s2": f"{{{WINDOW}, stride: 4, dense_layers: [2]}}",
    "stripes-only": f"{{{WINDOW}, stride: 4}}",
    "window-only": f"{{{WINDOW}, stride: 1024, offset: 1, head_step: 0}}",  # its first stripe lies past 32k tokens
}


class Stage(NamedTuple):
    length: int
    steps: int
    rows: int
    lr: float
    examples: int
    sharpness: float = 1.0  # YaRN's attention factor: the more keys a query sees, the more the right one must stand out

    def data(self, folder: Path) -> Path:
        return folder / "data" / f"{self.length}.jsonl"


STAGES = [
    Stage(256, 1200, 192, 2e-3, 150_000),
    Stage(2048, 500, 48, 5e-4, 25_000, sharpness=1.2),
    Stage(8192, 300, 16, 3e-4, 5400, sharpness=1.27),
    Stage(32768, 320, 8, 1.5e-4, 3000, sharpness=1.33),
]
# A long row teaches one key or two, and a model that sees so few forgets how to copy. These rows hold short examples.
SHORT_SHARE = 0.125


def write_data(folder: Path, stage: Stage) -> None:
    if not stage.data(folder).exists():
        recall_data(stage.data(folder), stage.length, stage.examples, seed=stage.length)


def sources(folder: Path, stage: Stage, first: Stage) -> str:
    shares = {stage: 1 - SHORT_SHARE, first: SHORT_SHARE}
    return json.dumps([{"path": str(one.data(folder)), "weight": share} for one, share in shares.items()])


def train_and_test(folder: Path, name: str, stages: list[Stage], settings: list[str], trials: int) -> str:
    """Returns the table of results. Progress goes to a log in the model's folder."""
    home, start = folder / name, []
    home.mkdir(exist_ok=True)
    with (home / "log.txt").open("a", buffering=1) as log, contextlib.redirect_stderr(log):
        for stage in stages:
            run = home / str(stage.length)
            schedule = [f"training.steps={stage.steps}", f"optimizer.lr={stage.lr}"]
            rows = [
                f"training.batch_size={stage.rows}",
                f"training.micro_batch_size={min(stage.rows, 2**16 // stage.length)}",
            ]
            data = [f"data.train={sources(folder, stage, stages[0])}", f"data.sequence_length={stage.length}"]
            model = [*start, f"model.architecture.rope_scaling.attention_factor={stage.sharpness}", *settings]
            broadloom.train(CONFIG, [f"output={run}", *schedule, *rows, *data, *model])
            if not (run / "model").exists():
                raise SystemExit(f"{run} was stopped. The same command goes on from there.")
            start = [f"model.pretrained={run}"]
        with (home / "recall.txt").open("w") as table, contextlib.redirect_stdout(table):
            lengths = ",".join(str(stage.length) for stage in stages[1:])
            recall(str(run), lengths=lengths, trials=trials, heat_map=home / "recall.svg", batch_size=32)
    return (home / "recall.txt").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/recall"))
    parser.add_argument("--models", nargs="+", choices=PATTERNS, default=list(PATTERNS))
    parser.add_argument("--trials", type=int, default=100, help="keys for each length and depth; a fifth for controls")
    parser.add_argument("--trial-run", action="store_true", help="a few steps only, to try the recipe on a CPU")
    arguments = parser.parse_args()
    folder, stages, trials = arguments.folder, STAGES, arguments.trials
    if arguments.trial_run:
        stages, trials = [Stage(96, 2, 2, 1e-3, 8), Stage(192, 2, 2, 1e-3, 8, sharpness=1.2)], 1

    with ProcessPoolExecutor(len(stages) + 1, multiprocessing.get_context("spawn"), show_log) as pool:
        list(pool.map(write_data, [folder] * len(stages), stages))
        print(f"Training. Each model's progress is in {folder}/MODEL/log.txt.", flush=True)
        tables = {
            name: pool.submit(
                train_and_test,
                folder,
                name,
                stages,
                [f"model.sparse_attention={PATTERNS[name]}"],
                trials if name == "s2" else -(-trials // 5),
            )
            for name in arguments.models
        }
        for name, table in tables.items():
            print(f"\n{name} ({folder / name / 'recall.svg'})\n{table.result()}", end="", flush=True)


if __name__ == "__main__":
    main()
