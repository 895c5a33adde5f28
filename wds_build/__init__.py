"""Rows to shards. These names are what a row format of your own needs."""

from wds_build.trajectory import BadRow, Image, Trajectory, Video
from wds_load.layout.turns import Thought, Turn

__all__ = ["BadRow", "Image", "Thought", "Trajectory", "Turn", "Video"]
