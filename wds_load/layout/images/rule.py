"""What the layout asks of a family of models about its images and videos."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from wds_load.format.manifest import Geometry
from wds_load.format.sample import Grid
from wds_load.layout.turns import Clip

#: Width and height in pixels.
Size = tuple[int, int]
#: An image's tokens in order. A string is markup, and a number that many payload tokens.
Spelling = Sequence[str | int]
#: The content of a checkpoint's JSON files, by `model`, `processor`, `image`, `video` and
#: `tokenizer`. One that the checkpoint lacks is empty.
Configs = Mapping[str, Mapping[str, Any]]


class VideoRule(ABC):
    """A model's own form for a video that is given to it. It merges neighbouring frames."""

    #: What the model's chat template writes for a video.
    placeholder: str
    #: The token of each position.
    token: str

    @abstractmethod
    def choose_frames(self, count: int, rate: float) -> list[int]:
        """The indices of the frames that the processor samples, of `count` at `rate` fps."""

    @abstractmethod
    def fit(self, size: Size, frames: int, cap: int | None) -> Grid:
        """The grid of each frame, in a video of that size and number of frames."""

    @abstractmethod
    def spell(self, clip: Clip) -> Spelling:
        """The video's tokens. Each frame has a count, which is 0 if it is merged into the last."""

    def seconds_per_step(self, clip: Clip) -> float | None:
        """The time from one merged frame to the next, for a model that must be told it."""
        return None

    def time_positions(self, clip: Clip) -> list[int] | None:
        """Each merged frame's rotary position in time. `None` if each is placed as an image is."""
        return None


class ImageRule(ABC):
    """How a family turns an image into tokens. It needs only a `Geometry`, and no checkpoint."""

    #: What the model's chat template writes for an image, and its processor replaces.
    placeholder: str
    #: What a template may write in its stead: the placeholder with the tokens round it.
    marked_placeholder = ""
    #: The token of each position.
    token: str
    #: Every added token that an image is written with.
    tokens: tuple[str, ...]
    #: `None` where a video is given as one image for each frame.
    video: VideoRule | None = None
    #: True where the tokens round the payload are the same for every image.
    fixed_markers = True

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    @classmethod
    @abstractmethod
    def read(cls, configs: Configs) -> Geometry:
        """The geometry in a checkpoint's settings.

        A `DatasetError` names any setting that this rule cannot follow.
        """

    @abstractmethod
    def fit(self, size: Size, cap: int | None) -> Grid:
        """The model's grid for an image of that size, once it is stored under that cap."""

    @abstractmethod
    def spell(self, grid: Grid) -> Spelling:
        """The markup and payload tokens that replace the template's placeholder."""

    def stored_size(self, size: Size, cap: int) -> Size:
        """The size to which an image over the cap is shrunk."""
        width, height = (max(1, round(side * cap / max(size))) for side in size)
        return width, height

    def fit_square(self, side: int) -> Grid:
        """The grid of an image that the build has cropped, or put on a canvas."""
        return self.fit((side, side), None)
