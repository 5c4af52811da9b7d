"""COINS: story completion with contextualised inference rules (Paul and Frank, 2021)."""

__version__ = "0.1.0"
