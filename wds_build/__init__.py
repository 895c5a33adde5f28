"""Rows to shards. These names are what a row format of your own needs."""

from wds_build.trajectory import BadRow, Image, Trajectory, Video
from wds_load.layout.turns import Thought, ToolCall, Turn

__all__ = ["BadRow", "Image", "Thought", "ToolCall", "Trajectory", "Turn", "Video"]
