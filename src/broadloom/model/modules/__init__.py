"""Any causal model of transformers, as units that run its own modules on the engine's weights.

`skeleton` builds the model with no memory behind its weights. `probe` runs it once on a few tokens to see how it is put
together, and declares its architecture. `units` then runs it a unit at a time. No file here names a family.
"""
