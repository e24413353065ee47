"""Forecasts how long a step would take on some ranks, and advises how to use them."""
