"""Parameters, layouts, schedules and their costs, as plain data. No torch."""

from broadloom.plan.feasibility import make_grid
from broadloom.plan.hardware import peak_flops
from broadloom.plan.placement import place
from broadloom.plan.schedule import build_schedule
from broadloom.plan.work import step_flops

__all__ = ["build_schedule", "make_grid", "peak_flops", "place", "step_flops"]
