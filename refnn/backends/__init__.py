"""Adapters that put real libraries behind the backend contract.

Each module imports its framework, and has public functions that convert weights and masks.
"""
