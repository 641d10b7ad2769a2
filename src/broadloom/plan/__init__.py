"""Parameters, layouts, schedules and their costs, as plain data. No torch."""

from broadloom.plan.estimate.hardware import peak_flops
from broadloom.plan.estimate.work import step_flops
from broadloom.plan.layout.feasibility import make_grid
from broadloom.plan.layout.placement import place
from broadloom.plan.schedule.build import build_schedule

__all__ = ["build_schedule", "make_grid", "peak_flops", "place", "step_flops"]
