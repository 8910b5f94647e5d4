"""Workloads, replay over HTTP, the simulator, and their reports."""
