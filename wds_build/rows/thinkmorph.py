"""ThinkMorph: a question and its image, then a thought, an image, a thought and the answer."""

from wds_build.readers.cells import Row, as_text, text_cell
from wds_build.rows.row_format import RowContext, RowFormat
from wds_build.trajectory import BadRow, MediaTurn, Trajectory
from wds_load.layout.turns import Thought, Turn

_COMMON = ("pid", "question", "answer", "problem_image_0")


def interleaved(row: Row, context: RowContext) -> Trajectory:
    task = _task(row, context)
    problem, reasoning = (
        context.media.image(row.get(column), column)
        for column in ("problem_image_0", "reasoning_image_0")
    )
    # The misspelling is the dataset's.
    before, after = (Thought(text_cell(row, f"resoning_thought_{n}")) for n in (0, 1))
    turns: tuple[MediaTurn, ...] = (
        Turn("user", (text_cell(row, "question") + "\n", problem)),
        Turn("assistant", (before, reasoning, after, text_cell(row, "answer"))),
    )
    return Trajectory(turns, task=task, pid=text_cell(row, "pid"))


def text_only(row: Row, context: RowContext) -> Trajectory:
    """Visual-OPSD's student, which sees the image before the question and reasons in words."""
    task = _task(row, context)
    problem = context.media.image(row.get("problem_image_0"), "problem_image_0")
    thought = Thought(text_cell(row, "full_text_only_thought"))
    turns: tuple[MediaTurn, ...] = (
        Turn("user", (problem, text_cell(row, "question"))),
        Turn("assistant", (thought, text_cell(row, "answer"))),
    )
    return Trajectory(turns, task=task, pid=text_cell(row, "pid"))


def _task(row: Row, context: RowContext) -> str | None:
    task = as_text(row.get("task"), "task").strip()
    if context.folder_task and "task" in row and task != context.folder_task:
        raise BadRow(
            f"its task {task!r} is not the folder's, {context.folder_task!r} "
            "(--task-column task takes the rows' word for it)",
            "wrong task",
        )
    return task or None


THINKMORPH = RowFormat(
    ((*_COMMON, "resoning_thought_0", "reasoning_image_0", "resoning_thought_1"),),
    interleaved,
    {"task": ()} | {f"resoning_thought_{n}": (f"reasoning_thought_{n}",) for n in (0, 1)},
    trims=True,
    spare=("full_text_only_thought",),
    guarded=False,
)
THINKMORPH_TEXT = RowFormat(
    ((*_COMMON, "full_text_only_thought"),),
    text_only,
    {"task": ()},
    trims=True,
    spare=("reasoning_image_0", *(f"re{a}soning_thought_{n}" for a in ("", "a") for n in (0, 1))),
    guarded=False,
)
