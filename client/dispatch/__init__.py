"""Devices, handles, placement, and the plans by which ops are issued."""
