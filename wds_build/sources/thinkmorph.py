"""ThinkMorph: a question and its image, then a thought, an image, a thought and the answer."""

from wds_build.sources.cells import text_cell
from wds_build.sources.rows import Context, Row, RowFormat
from wds_build.trajectory import BadRow, Trajectory
from wds_load.layout.turns import Thought, Turn


def convert(row: Row, context: Context) -> Trajectory:
    task = str(row.get("task") or "").strip()
    if context.folder_task and "task" in row and task != context.folder_task:
        raise BadRow(
            f"its task {task!r} is not the folder's, {context.folder_task!r}", "wrong task"
        )
    problem, reasoning = (
        context.image(row.get(column), column)
        for column in ("problem_image_0", "reasoning_image_0")
    )
    # The misspelling is the dataset's.
    before, after = (Thought(text_cell(row, f"resoning_thought_{n}")) for n in (0, 1))
    turns = (
        Turn("user", (text_cell(row, "question") + "\n", problem)),
        Turn("assistant", (before, reasoning, after, text_cell(row, "answer"))),
    )
    return Trajectory(turns, task=task or None, pid=text_cell(row, "pid"))


THINKMORPH = RowFormat(
    (
        "pid",
        "question",
        "answer",
        "problem_image_0",
        "resoning_thought_0",
        "reasoning_image_0",
        "resoning_thought_1",
    ),
    convert,
)
