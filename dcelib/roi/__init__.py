"""Regions of interest: grown from a voxel, or encoded as text."""
