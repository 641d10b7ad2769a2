"""Layouts, schedules and their costs, as plain data. No torch."""
