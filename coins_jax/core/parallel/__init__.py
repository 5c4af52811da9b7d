"""Devices and hosts, and how parameters and work are spread over them."""
