"""Layers, attention, adapters and pretrained weights, for both systems' networks."""
