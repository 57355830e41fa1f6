"""Kinetic models fitted voxel by voxel. Start reading at `fit`; docs/voxel-maps.md has the method."""

from dcelib.voxels.enhancement import compute_enhancement_maps
from dcelib.voxels.fit import VoxelFit, estimate_vp_penalty, fit_voxels
from dcelib.voxels.maps import Map, VoxelMaps, voxel_maps
from dcelib.voxels.models import MODEL_TITLES, MODELS

__all__ = [
    "MODELS",
    "MODEL_TITLES",
    "Map",
    "VoxelFit",
    "VoxelMaps",
    "compute_enhancement_maps",
    "estimate_vp_penalty",
    "fit_voxels",
    "voxel_maps",
]
