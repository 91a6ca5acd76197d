"""From an op graph and a budget to a schedule of tasks."""
