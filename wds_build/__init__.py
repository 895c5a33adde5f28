"""Rows to shards. These names are what a row format of your own needs."""

from wds_build.trajectory import BadRow, Image, Trajectory, Video
from wds_load.layout.turns import Masked, Thought, ToolCall, Turn

__all__ = ["BadRow", "Image", "Masked", "Thought", "ToolCall", "Trajectory", "Turn", "Video"]
