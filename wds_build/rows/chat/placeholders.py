"""How models and datasets spell an image's or a video's place in a text."""

import re

_FILE = (
    r"(?P<file>https?://[^\s<>]{1,2000}|data:[^\s<>]+"
    r"|[^<>\n]{1,1000}\.(?i:png|jpe?g|webp|gif|bmp|tiff?|mp4|mov|mkv|webm|avi))"
)
#: Tags around the name of a file, by the kind of media.
FILE_TAGS = {
    "image": [
        re.compile(rf"{start}{_FILE}{end}")
        for start, end in (
            ("<img>", "</img>"),
            ("<image>", "</image>"),
            (r"<\|vision_start\|>", r"<\|vision_end\|>"),
        )
    ],
    "video": [re.compile(rf"<video>{_FILE}</video>")],
}
#: Markers that take the row's media in turn. Of a row's, the first here that it has counts.
#: A lone `<|image_pad|>` is not among them, since a text that spells a token stays text.
MARKERS = {
    "image": (
        "<image>",
        "<|vision_start|><|image_pad|><|vision_end|>",
        *("<img><IMG_CONTEXT></img>", "<IMG_CONTEXT>", "<img></img>"),
        *("<image_placeholder>", "<ImageHere>", "<|image|>", "<start_of_image>"),
    ),
    "video": ("<video>", "<|vision_start|><|video_pad|><|vision_end|>", "<|video|>"),
}
#: A marker that says which of the row's images it is, counting from 1.
NUMBERED = re.compile(r"<\|?image[ _]?(?P<number>\d{1,4})\|?>")
#: Any of those, and others whose content no format fills in.
ANY_PLACEHOLDER = re.compile(
    "|".join(
        [
            *(re.escape(marker) for markers in MARKERS.values() for marker in markers),
            r"<\|?image[ _]?\d{1,4}\|?>|<img>[^<>\n]{1,1000}</img>",
            r"<audio>|<bbox>|<ref-object>|<image_start>",
        ]
    )
)
