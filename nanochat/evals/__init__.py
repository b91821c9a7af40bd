"""Bits per byte, CORE, and the table that compares models."""
