"""The choices that no published trainer fixes. A dataset records the ones it was built with."""

from dataclasses import dataclass

from wds_load.errors import UsageError

# Raise this when the same turns and settings would give other ids or spans.
# Version 1 trimmed every row's text, wrote no BOS, and gave every model Qwen's image tokens.
LAYOUT_VERSION = 2
#: `model` is the checkpoint's own Jinja template, and `file` the user's.
JINJA_TEMPLATES = ("model", "file")
TEMPLATES = ("chatml", "raw", "plain", *JINJA_TEMPLATES)

IM_START, IM_END = "<|im_start|>", "<|im_end|>"
VISION_START, VISION_END, IMAGE_PAD = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
THINK_START, THINK_END = "<think>", "</think>"
IMAGE_TOKENS = (VISION_START, VISION_END, IMAGE_PAD)
CONTROL_TOKENS = (IM_START, IM_END, *IMAGE_TOKENS, THINK_START, THINK_END)


@dataclass(frozen=True)
class LayoutSettings:
    template: str = "chatml"
    system_prompt: str = ""
    scaffold: str = "<image_gen> generate image {rows} {cols}"
    separator: str = ""
    answer_wrapper: str = "{answer}"
    allow_tokens: tuple[str, ...] = ()
    code_offset: int | None = None
    version: int = LAYOUT_VERSION

    def __post_init__(self) -> None:
        if self.template not in TEMPLATES:
            raise UsageError(f"template is {self.template!r}: choose from {', '.join(TEMPLATES)}")
        if self.answer_wrapper.count("{answer}") != 1:
            raise UsageError(f"the answer wrapper {self.answer_wrapper!r} needs {{answer}} once")
        if self.code_offset is not None and self.code_offset < 0:
            raise UsageError(f"the code offset is {self.code_offset}: it cannot be negative")
        free_text = (self.scaffold, self.separator, self.answer_wrapper, *self.allow_tokens)
        if any(
            "\ud800" <= letter <= "\udfff" for letter in "".join([self.system_prompt, *free_text])
        ):
            raise UsageError("a flag's text is not UTF-8: check the terminal's encoding")
        for token in IMAGE_TOKENS:
            if any(token in text for text in free_text):
                raise UsageError(f"{token} can come only from an image: take it out of the flags")

    def scaffold_for(self, rows: int, cols: int) -> str:
        return self.scaffold.replace("{rows}", str(rows)).replace("{cols}", str(cols))
