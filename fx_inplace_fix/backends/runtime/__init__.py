"""Repairs running code: saved tensors are kept by reference, and copied before a write."""
