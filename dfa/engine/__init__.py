"""Runs one rank's schedule on its device."""
