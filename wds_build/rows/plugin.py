"""`--format package.module:function`: a user's own function from a row to a `Trajectory`."""

import hashlib
import inspect
import os
import re
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from wds_build.media.codes import as_array
from wds_build.media.locating import Media
from wds_build.plugins import load_function, name_of
from wds_build.rows import tracking
from wds_build.rows.columns import Columns
from wds_build.rows.function_digest import function_digest
from wds_build.rows.row_format import RowContext, RowFormat
from wds_build.trajectory import BadRow, Codes, Image, Trajectory, Video
from wds_load.errors import DatasetError
from wds_load.layout.turns import Turn


class FormatFailure(DatasetError):
    """The user's function failed, and not through the row's fault: the build stops."""


def plugin_format(given: str | Callable[..., Any]) -> RowFormat:
    function = given if callable(given) else load_function(given, "--format")
    name = name_of(given)

    def convert(row: Columns, context: RowContext) -> Trajectory:
        try:
            trajectory = function(row.for_user())
        except SystemExit as error:
            raise FormatFailure(
                f"{name} called sys.exit({error.code!r}): raise BadRow to reject a row"
            ) from None
        except FileNotFoundError as error:
            cause = f"{name} found no file {os.path.basename(str(error.filename))}"
            raise BadRow(cause, "missing file", f"Tried {error.filename}.") from None
        except (DatasetError, MemoryError):
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next(f for f in reversed(frames) if f.filename != tracking.__file__)
            where = f"{os.path.basename(frame.filename)}, line {frame.lineno}"
            # An object's address differs from run to run, and the dataset stores the cause.
            said = re.sub(r" at 0x[0-9a-f]+", "", str(error))[:500]
            cause = f"{name} raised {type(error).__name__}: {said} ({where})"
            # Pillow's complaints about a picture are OSErrors too, of no system call.
            by_pillow = "PIL" in Path(frame.filename).parts and not getattr(error, "errno", None)
            if isinstance(error, OSError | ImportError) and not by_pillow:
                raise FormatFailure(cause) from error
            raise BadRow(cause, "error in the format function") from None
        if not isinstance(trajectory, Trajectory):
            raise BadRow(f"{name} returned {type(trajectory).__name__}, not a Trajectory")
        turns, rejected = (
            _loaded(t, context.media) for t in (trajectory.turns, trajectory.rejected)
        )
        return replace(trajectory, turns=turns, rejected=rejected)

    return RowFormat(((),), convert, {}, guarded=False)


def code_digest(given: str | Callable[..., Any]) -> str | None:
    """A hash of the file of a user's function, so that a build is not resumed by other code.

    Of a function that cannot be imported, what it refers to: its file also holds `build`'s call.
    """
    if callable(given):
        return function_digest(given)
    file = getattr(inspect.getmodule(load_function(given, "--format")), "__file__", None)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:16] if file else None


def _loaded(value: Any, media: Media) -> Any:
    """The value, with the cell in each `Image` and `Video` read.

    `tidy` refuses what is misplaced.
    """
    if isinstance(value, list | tuple):
        return [_loaded(item, media) for item in value]
    if isinstance(value, Turn):
        return replace(value, parts=_loaded(value.parts, media))
    if isinstance(value, Image):
        return media.image(value.data, value.name)
    if isinstance(value, Codes):
        image = value.image if isinstance(value.image, Image | None) else Image(value.image)
        return replace(value, array=as_array(value.array), image=_loaded(image, media))
    if isinstance(value, Video):
        cell: Any = value.frames
        if isinstance(cell, list | tuple):
            if cell and all(isinstance(frame, Codes) for frame in cell):
                return replace(value, frames=_loaded(cell, media))
            cell = [frame.data if isinstance(frame, Image) else frame for frame in cell]
        return media.video(cell, "a video")
    return value
