"""Renderers of a report's blocks, one module for each output format."""
