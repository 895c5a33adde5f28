"""The chats, images and video on which a build is compared with the model's own code."""

import PIL.Image

from wds_load.layout.images.rule import Size
from wds_load.layout.turns import Chat, Clip, SizedTurn, Slot, Thought, ToolCall, Turn

# Scripts with combining marks, digits and runs of white space are where tokenizers go apart.
TEXT = "Add 1234 to नमस्ते, สวัสดี, 你好 and café:\n\n    if x:  return 'y'"
LISTED = TEXT + "\n\n1. Mix [\n    20, 3]"
ASKED: SizedTurn = Turn("user", [TEXT])
SAID: SizedTurn = Turn("assistant", ["It is\n  done."])
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A name."}}}
_FUNCTION = {"name": "weather", "description": "Today's weather.", "parameters": _SCHEMA}
_CALL = ToolCall("weather", {"city": "Oslo"}, "a1b2c3d4e")
_RESULT: SizedTurn = Turn("tool", ["Rain."], fields={"name": _CALL.name, "tool_call_id": _CALL.id})
CHATS = {
    "one turn": Chat([ASKED, SAID]),
    "many turns": Chat([ASKED, SAID, Turn("user", ["And now?"]), SAID]),
    "a system prompt": Chat([Turn("system", ["Be brief."]), ASKED, SAID]),
    "a thought": Chat([ASKED, Turn("assistant", [Thought("Hm.", "field"), "Yes."])]),
    "a prompt": Chat([ASKED], awaits_answer=True),
    "tools": Chat(
        [ASKED, Turn("assistant", [_CALL]), _RESULT, SAID],
        [{"type": "function", "function": _FUNCTION}],
    ),
}
IMAGE_SIZES = ((333, 250), (90, 700))
VIDEO_SIZE, VIDEO_RATE, VIDEO_FRAMES = (333, 250), 10, (0, 6, 12, 18)


def about(image: Slot | Clip) -> Chat:
    return Chat([Turn("user", [image, "What is this?"]), SAID])


def picture(size: Size, shade: int = 0) -> PIL.Image.Image:
    """A smooth probe image that changes when it is cropped, turned or taken out of order."""
    ramp = PIL.Image.linear_gradient("L")
    bands = ramp, ramp.rotate(90), PIL.Image.new("L", ramp.size, 10 * shade)
    return PIL.Image.merge("RGB", bands).resize(size)
