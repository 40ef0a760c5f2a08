"""Threads, memory limits, warnings and shared types."""
