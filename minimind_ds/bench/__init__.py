"""Measure speed and memory on this device."""
