"""Conversions to and from Gymnasium, PettingZoo and TorchRL."""
