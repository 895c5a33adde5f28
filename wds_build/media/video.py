"""A video as a few frames of one size. Files are decoded by PyAV, which is optional."""

import io
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import PIL.Image

from wds_build.media.images import MAX_PIXELS, decode_image, resize
from wds_build.trajectory import BadRow, Image, Video
from wds_load.errors import DatasetError

DEFAULT_FRAMES = 8
MAX_FRAMES = 4096
# Frames wait uncompressed for the image workers, at three bytes a pixel.
MAX_VIDEO_PIXELS = 1_000_000_000

# Not all that FFmpeg knows: a playlist would have it open other files and URLs.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif,apng"
# In these, every packet is one frame with its time, and seeking is exact.
_INDEXED = ("mov", "matroska")
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"uuid", b"sidx")
_FULL_RANGE = 2  # FFmpeg's number for it, which PyAV calls JPEG
_TURN = PIL.Image.Transpose
# By the signs of the four entries of a display matrix that turn and mirror.
_UPRIGHT = {
    (-1, 0, 0, 1): _TURN.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): _TURN.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): _TURN.ROTATE_180,
    (0, -1, 1, 0): _TURN.ROTATE_90,
    (0, 1, -1, 0): _TURN.ROTATE_270,
    (0, 1, 1, 0): _TURN.TRANSPOSE,
    (0, -1, -1, 0): _TURN.TRANSVERSE,
}


@dataclass(frozen=True)
class FrameChoice:
    """`--frames` and `--fps`. No frame is taken twice, so a short video gives fewer.

    With neither, a model's `chooser` takes a file's number of frames and their rate, and decides.
    """

    frames: int | None = None
    fps: float | None = None
    chooser: Callable[[int, float], list[int]] | None = None

    def of_times(self, seconds: Sequence[float], rate: float | None = None) -> list[int]:
        if self.chooser and rate and self.frames is None and self.fps is None:
            return self.chooser(len(seconds), rate)
        if self.fps is None:
            return _spread(len(seconds), self.frames or DEFAULT_FRAMES)
        chosen: dict[int, int] = {}
        for number, time in enumerate(seconds):
            # The first frame of each tick. Containers round their times, some to a millisecond.
            chosen.setdefault(math.floor((time - seconds[0] + 1e-3) * self.fps), number)
        return [*chosen.values()][: self.frames]


def video_of_frames(count: int, load: Callable[[int], Image], choice: FrameChoice) -> Video:
    """A video from a list of images. They have no times, and only `--frames` thins them."""
    chosen = _within_limit(_spread(count, choice.frames or count), "the list of frames")
    frames = map(load, chosen)
    return _of_one_size((decode_image(f.data, f.name).picture, f) for f in frames)


def video_of_file(data: bytes, name: str, choice: FrameChoice) -> Video:
    try:
        import av
    except ImportError:
        raise DatasetError(
            f"{name} is a video file, and decoding it needs PyAV: pip install av"
        ) from None
    if _declared_size(data) > len(data):
        raise _damaged(name, "it is shorter than its header says")
    try:
        with _open(data, name) as container:
            stream = container.streams.video[0]
            indexed = container.format.name.split(",")[0] in _INDEXED
            stamps, keys = (_index if indexed else _play_through)(container, stream, name)
            seconds = [float(stamp * stream.time_base) for stamp in stamps]
            rate = float(stream.average_rate or 0) or _mean_rate(seconds)
        chosen = _within_limit(choice.of_times(seconds, rate), name)
        with _open(data, name) as container:
            stream = container.streams.video[0]
            if indexed:
                frames = _seek(container, stream, [stamps[number] for number in chosen], keys)
            else:
                frames = _count_off(container.decode(stream), chosen)
            pictures = (_upright(frame, stream.sample_aspect_ratio) for frame in frames)
            video = _of_one_size(
                (picture, Image(b"", f"a frame of {name}")) for picture in pictures
            )
    except MemoryError:
        raise
    except av.FFmpegError as error:
        raise _damaged(name, error.strerror) from None
    if not chosen or len(video.frames) < len(chosen):
        raise _damaged(name, "frames are missing")
    # As models' processors count time: a container's own stamps are rounded, and may be uneven.
    return Video(video.frames, tuple(number / rate for number in chosen) if rate else ())


def _mean_rate(seconds: Sequence[float]) -> float | None:
    length = seconds[-1] - seconds[0] if seconds else 0
    return (len(seconds) - 1) / length if length else None


def _spread(available: int, wanted: int) -> list[int]:
    return [round(place) for place in np.linspace(0, available - 1, min(available, wanted))]


def _within_limit(chosen: list[int], name: str) -> list[int]:
    if len(chosen) > MAX_FRAMES:
        raise BadRow(f"{name} gives more than {MAX_FRAMES:,} frames: lower --frames", "too long")
    return chosen


def _damaged(name: str, why: object) -> BadRow:
    return BadRow(f"{name} is cut, damaged or not a video: {why}", "damaged video")


def _declared_size(data: bytes) -> int:
    """The file size that the header declares, or 0. FFmpeg takes a cut file for a shorter video."""
    if data.startswith(b"RIFF"):
        return 0 if data[4:8] == b"\xff" * 4 else int.from_bytes(data[4:8], "little")
    if data.startswith(_MATROSKA) and (start := data.find(_SEGMENT, 0, 256) + 4) > 3:
        # The leading zeros of the size give its length, and all ones mean unknown.
        length = min(8, 9 - int.from_bytes(data[start : start + 1], "big").bit_length())
        unknown = (1 << 7 * length) - 1
        size = int.from_bytes(data[start : start + length], "big") & unknown
        return 0 if size == unknown else start + length + size
    end = 0
    while data[end + 4 : end + 8] in _MP4_BOXES:
        size = int.from_bytes(data[end : end + 4], "big")
        size = int.from_bytes(data[end + 8 : end + 16], "big") if size == 1 else size
        if size < 8:
            break
        end += size
    return end


def _open(data: bytes, name: str) -> Any:
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    # Before version 19, which has no such argument, PyAV refuses a title that is not UTF-8.
    old = int(av.__version__.partition(".")[0]) < 19
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if old else {}
    container = av.open(io.BytesIO(data), "r", container_options=options, **lenient)
    streams = container.streams.video
    if not streams or streams[0].codec_context is None:
        container.close()
        raise _damaged(name, "it has no picture that can be decoded")
    streams[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
    return container


def _index(container: Any, stream: Any, name: str) -> tuple[list[int], list[int]]:
    """The times of the frames shown, and of the key frames, with nothing decoded."""
    shown, keys = set(), set()
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise _damaged(name, "a frame is incomplete")
        if packet.size and packet.pts is not None:
            if not packet.is_discard:
                shown.add(packet.pts)
            if packet.is_keyframe:
                keys.add(packet.pts)
    return sorted(shown), sorted(keys)


def _play_through(container: Any, stream: Any, name: str) -> tuple[list[int], list[int]]:
    stamps: list[int] = []
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise _damaged(name, "a frame is incomplete")
        stamps += [frame.pts or frame.dts or 0 for frame in packet.decode()]
    # An AVI's times are in the order of decoding, not of showing.
    return sorted(stamps), []


def _seek(container: Any, stream: Any, wanted: list[int], keys: list[int]) -> Iterator[Any]:
    """Decodes only from the key frame before each frame, so a long video costs little more."""
    frames, reached = container.decode(stream), 1
    for stamp in wanted:
        if (passed := bisect_right(keys, stamp)) > reached:
            container.seek(keys[passed - 1], stream=stream)
            frames, reached = container.decode(stream), passed
        found = next((f for f in frames if f.pts is not None and f.pts >= stamp), None)
        if found is None:
            return
        yield found


def _count_off(frames: Iterable[Any], chosen: list[int]) -> Iterator[Any]:
    wanted = set(chosen)
    numbered = zip(range(max(chosen, default=-1) + 1), frames, strict=False)
    return (frame for number, frame in numbered if number in wanted)


def _upright(frame: Any, pixel_shape: Any) -> PIL.Image.Image:
    """A frame as a player shows it: with square pixels, and turned as the phone was held."""
    # PyAV before 17 heeds the file's colour standard and range only when given two unlike ranges.
    own, other = ("JPEG", "MPEG") if frame.color_range == _FULL_RANGE else ("MPEG", "JPEG")
    picture: PIL.Image.Image = frame.to_image(src_color_range=own, dst_color_range=other)
    if pixel_shape and 1 / 4 <= pixel_shape <= 4:
        picture = resize(picture, (max(1, round(picture.width * pixel_shape)), picture.height))
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return picture
    entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]
    turn = _UPRIGHT.get(tuple(np.sign(entries).tolist()))
    return picture if turn is None else picture.transpose(turn)


def _of_one_size(frames: Iterable[tuple[PIL.Image.Image, Image]]) -> Video:
    """A video of the frames at the first one's size. A frame of that size keeps its own file."""
    kept: list[Image] = []
    size = None
    for picture, file in frames:
        size = size or picture.size
        if (len(kept) + 1) * size[0] * size[1] > MAX_VIDEO_PIXELS:
            raise BadRow(
                f"the video's frames have more than {MAX_VIDEO_PIXELS:,} pixels: lower --frames",
                "video too large",
            )
        if not file.data or picture.size != size:
            buffer = io.BytesIO()
            resize(picture, size).save(buffer, "PPM")
            file = Image(buffer.getvalue(), file.name)
        kept.append(file)
    return Video(tuple(kept))
