"""Kernels in Gluon, the lower level of Triton. A caller imports one only if this release may run it."""

# Those that have run these kernels and attention's on a card, and those that have only compiled them.
RUN_RELEASE, COMPILED_RELEASES = "3.6.", ("3.7.", "3.8.")
