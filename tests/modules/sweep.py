"""Tries a tiny model of every causal family of transformers: `python -m tests.modules.sweep [MODEL_TYPE...]`.

Each must take transformers' own steps on packed rows, or be refused. It takes minutes, so CI has only the common ones.
"""

import sys
import tempfile
import traceback
import warnings
from collections import Counter

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from broadloom import BroadloomError
from broadloom.model.opening import open_architecture
from tests.families import auto_class, tiny_config
from tests.modules.oracle import assert_same_steps, config_for, our_steps, saved_model, their_steps
from tests.training.harness import merge

MOST_PARAMETERS = 20_000_000


def outcome(model_type, folder):
    try:
        config = transformers.AutoConfig.for_model(**tiny_config(model_type))
        with torch.device("meta"):
            if (size := auto_class(config).from_config(config).num_parameters()) > MOST_PARAMETERS:
                return "no tiny model", f"{size:,} parameters"
        model, config = saved_model(model_type, folder), config_for(folder)
        steps = their_steps(model, config)
    except Exception as error:
        return "no tiny model", repr(error)
    try:
        architecture = open_architecture(config.model)
        assert_same_steps(merge([our_steps(config)]), steps)
    except BroadloomError as error:
        return "refused", str(error).rpartition("config.json: ")[2]
    except Exception:
        return "WRONG", traceback.format_exc(-2)
    pipeline = ", no pipeline" * architecture.embedding.hands_on_more
    return "matches", architecture.modules.describe(torch.device("cpu")) + pipeline


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            kind, detail = outcome(model_type, folder)
        counts[kind] += 1
        print(f"{model_type:28}{kind:15}{detail if kind == 'WRONG' else detail[:200]}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    raise SystemExit("WRONG" in counts)


if __name__ == "__main__":
    main()
