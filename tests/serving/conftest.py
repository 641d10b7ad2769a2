from importlib.util import find_spec

# A machine that only runs the GPU tests needs no extras.
collect_ignore_glob = [] if all(map(find_spec, ["lm_eval", "openai", "uvicorn"])) else ["test_*.py"]
