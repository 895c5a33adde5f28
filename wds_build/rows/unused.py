"""Whether a converted row lacks something that its answer may depend on.

Of the values that its format has not used, prose, media and a chat's hints stop the build. One that
would change the target or its loss makes the row bad, as does a text that stands for something
absent. Ids, scores and labels only give a notice.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NoReturn

from wds_build.media.images import content_of
from wds_build.notices import Notice, is_ignored, unused_column
from wds_build.readers.cells import Row, as_list, excerpt, media_kind
from wds_build.rows.chat.conversation import CHAT
from wds_build.rows.chat.markers import ANY_MARKER, NUMBERED
from wds_build.rows.chat.messages import MASK_KEYS, as_bool
from wds_build.rows.columns import Columns, folded, is_media_column
from wds_build.rows.plugin import FormatFailure
from wds_build.rows.tracking import KeyPath, from_json
from wds_build.trajectory import (
    CHAT_KINDS,
    BadRow,
    MediaTurn,
    RejectKind,
    Still,
    Trajectory,
    Video,
    first_trained,
    images_of,
)
from wds_load.layout.turns import text_of

_MASK = re.compile(
    r"(.*_)?(loss_?(mask|weight|scale)s?|train(ing)?_details?|train_on_.*|is_masked)"
)
_NESTED_MASK = re.compile(r"mask|learn|(is|should|no)_(train|trainable|loss)|(has|with|use)_loss")
_RANGE = re.compile(
    r"((video|clip|segment)_?)?(start|end|begin)(_?(time|frame|sec|seconds|s|ms|timestamp))?"
    r"|(time|frame|clip)_?range|bound"
)
_OPTIONS = re.compile(
    r"((answer|mc|multiple|possible)_?)?(options|choices|candidates|alternatives|endings)"
    r"|(option|choice|ending)_?(\d+|[a-z])"
)
_GROUNDING_TAG = re.compile("<bbox>|<ref-object>")
_LOCATION = re.compile(r".*[_ ](paths?|files?|urls?)")
_ORIGIN = re.compile(r".*(id|key|name|path|file|url|link|source)s?_*")
_VERDICT = re.compile(r"(.*_)?(label|correct|gold|score|rank)(_.*)?")

# Names under which even a few words are something to answer about.
_INPUT = re.compile(
    r"(.*_)?(passage|context|document|article|paragraph|story|table|schema|evidence|premise|fact"
    r"|code|input|history)s?(_?\d+)?|nums|numbers"
)
# Beside a chat, any text under these names is a part of its prompt.
_PROMPT = re.compile("question|query|problem|instruction|text|system_?(msg|text)")
# Names under which a text is a label, unless it is long.
_LABEL = re.compile(
    r"(.*[_-])?(id|key|name|title|type|(sub)?(categor(y|ie)|class|topic|field|task)|label|tag|skill"
    r"|subject|domain|licen[sc]e|author|date|time(stamp)?|at|url|path|model|status|agent"
    r"|photographer|owner|attribution)(e?s)?"
)
# Names under which a single word or number is a part of the question.
_CLUE = re.compile(
    r"(hint|clue|tip|cue|distractor|option|choice|(wrong|incorrect)(_?answer)?|constraint|unit|given"
    r"|context|passage|premise|hypothesis|evidence|document|pdf|background|sentence)s?"
    r"(_?(\d+|text|path|file)|_[a-z])?"
)
# Further names under which a few words only describe the row, or are a second answer.
_SHORT_LABEL = re.compile(
    r".*(name|type|level|difficulty|grade|genre|source|origin|dataset|lang(uage)?|country|version"
    r"|annotator|user|created|updated|published|concept|keyword|phrase|token|(?<![a-z])location"
    r"|answer|response|output|completion|solution|truth|gold)s?"
)
_IDENTIFIER = re.compile(
    r"[\d\s.,:/%-]*|[-+\d.]+e[-+]\d+"  # numbers
    r"|\S*[_/:]\S*|[\w.#-]*\d[\w.#-]*|\w+(-\w+){2,}"  # one word with a separator or a digit
    r"|.*\.[a-z]{2,4}|.*\d:\d\d:\d\d.*|(\d+ )?\w+ (\d+, )?[12]\d{3}"  # a file's name, a date
)
# A date as mail and feeds write it, and a citation: many words, and no prose.
_DATE_OR_CITATION = re.compile(
    r"\w{3}, \d\d? \w{3} \d{4} [\d:]+ [-+\w]+|.{1,150}, (vol|pp)\. ?\d([-\d ,.()]|pp|no)*"
)
# Names of objects that describe the row.
_METADATA = re.compile(r"(.*_)?(meta(data)?|info|exif|header|signals)")
_MEDIA_ID = re.compile(r"(image|img|video)_?(id|name)s?")
_NO_IMAGE = re.compile("audio|wav|video|mp4|pdf", re.IGNORECASE)
_MEDIA_BYTES = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|II\*\0|MM\0\*|%PDF|ID3|OggS|.{4}ftyp")
# A letter of the scripts that set no space between words. Two count as a word.
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_WORDS_IN_SENTENCE = 3
_WORDS_IN_PROSE = 6
_WORDS_IN_LONG_LABEL = 30
_MAX_CAPTION_LENGTH = 200
# Of a label's values, at most this share are different ones.
_MOST_DISTINCT = 3 / 4
_MAX_DEPTH = 16

_PLACEHOLDERS = "placeholders that place nothing"
_PRINTED = "lists or chats saved as a string"
_PATHS = "paths in place of texts"
# How messages or typed parts begin, in JSON or as Python prints them.
_PRINTED_CHAT = re.compile(
    r"""\s*(\[\s*)?\{(?=.*['"](role|from)['"]\s*:\s*['"](system|user|human|assistant|gpt)['"])"""
    r"""\s*['"](role|from|content|value)['"]|\s*\[\s*\{\s*'type':\s*'(text|image)""",
    re.DOTALL,
)
_ASKS_FOR_A_LIST = re.compile(r"\[|list|array|python|json|print|output", re.IGNORECASE)
# What follows a marker that a text only talks about.
_MENTION = re.compile(r" (tag|element|token|placeholder|marker)s?\b| is an? (\w+ )?t[ao]")
_MAX_MARKERS = 100


def check_unused(
    unused: Sequence[tuple[KeyPath, Any]], row: Row, columns: Columns, trajectory: Trajectory
) -> None:
    """Raises `BadRow` or `FormatFailure` if the sample may be wrong without those values."""
    media: list[KeyPath] = []
    prose: list[KeyPath] = []
    for path, value in unused:
        _check_target(path, value, row, columns, trajectory)
        key = folded(path[-1])
        if _is_lost_media(path, value, row, trajectory):
            media.append(path)
        elif len(path) == 1 and columns.context.format.is_content(key) and not is_media_column(key):
            # Beside a caption or a text, a question or an answer counts however short it is.
            prose.append(path)
        elif _is_lost_prose(path, value, columns, trajectory):
            prose.append(path)
    if media or prose:
        raise FormatFailure(_unread_message(media, prose, columns, trajectory))


def _unread_message(
    media: list[KeyPath], prose: list[KeyPath], columns: Columns, trajectory: Trajectory
) -> str:
    names = list(dict.fromkeys(map(_name_of, media + prose)))[:20]
    lines = [f"the sample would be made without the prose or media in {', '.join(names)}."]
    # Only a whole column can be put into a prompt.
    texts = [path[0] for path in prose if len(path) == 1]
    files = [path[0] for path in media if len(path) == 1 and not _NO_IMAGE.search(path[0])]
    is_chat = columns.context.format is CHAT and trajectory.kind in CHAT_KINDS
    if texts and is_chat:
        taken = columns.own_name("context")
        fields = texts if taken is None or taken in texts else [taken, *texts]
        pattern = " ".join(name if "{" in name else f"{{{name}}}" for name in fields)
        flag = shlex.quote(f"context={fields[0] if len(fields) == 1 else pattern}")
        lines.append(f"If the question needs it: --column {flag}")
    if len(texts) == 1 and is_chat and not trajectory.rejected:
        flag = shlex.quote(f"thought={texts[0]}")
        lines.append(f"If it is the reasoning before the answer: --column {flag}")
    if len(files) == 1 and not any(images_of(trajectory.turns)):
        path = f"FOLDER/{{{files[0]}}}.jpg" if _MEDIA_ID.fullmatch(folded(files[0])) else files[0]
        lines.append(f"If it is the row's image: --column {shlex.quote(f'image={path}')}")
    flags = " ".join(f"--ignore {shlex.quote(name)}" for name in names)
    return "\n".join([*lines, f"If nothing in the sample depends on it: {flags}"])


def _name_of(path: KeyPath) -> str:
    return unused_column(".".join(path)).kind.removeprefix("unused column ")


# Prose and media


def _leaves(path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, str | bytes]]:
    """The texts and bytes at any depth of a value, each with its keys."""
    if isinstance(value, str) and not _is_in_metadata(path[-1:]):
        value = from_json(value)
    if isinstance(value, str | bytes):
        yield path, value
    elif isinstance(value, dict) and len(path) < _MAX_DEPTH:
        for key, item in dict.items(value):
            yield from _leaves((*path, str(key)), item)
    elif isinstance(value, list) and value and not isinstance(value[0], int | float):
        for item in value:
            yield from _leaves(path, item)


def _is_lost_prose(path: KeyPath, value: Any, columns: Columns, trajectory: Trajectory) -> bool:
    """The sample may have the text anyway, as when a column repeats a message."""
    is_chat = trajectory.kind in CHAT_KINDS
    if isinstance(value, int | float):
        return is_chat and _is_clue(path) and not isinstance(value, bool)
    if is_chat and isinstance(value, str) and _PROMPT.fullmatch(folded(".".join(path))):
        texts = [value]
    else:
        texts = [
            text
            for keys, text in _texts_in(path, value)
            if _is_prose(keys, text) or (is_chat and _is_short_content(keys, text, columns))
        ]
        if isinstance(value, list | dict) and _INPUT.fullmatch(folded(path[-1])):
            texts.append(str(value))  # a table, however short its cells
    pieces = [piece for text in texts for piece in ANY_MARKER.split(text)]
    said = "".join(text for _, text in _texts_by_role(trajectory)) if pieces else ""
    return any(piece.strip() not in said for piece in pieces)


def _texts_in(path: KeyPath, value: Any) -> Iterator[tuple[KeyPath, str]]:
    for keys, leaf in _leaves(path, value):
        text = leaf.decode(errors="replace") if isinstance(leaf, bytes) else leaf
        is_binary = isinstance(leaf, bytes) and "\ufffd" in text
        if not is_binary:
            yield keys, text.strip()


def _count_words(text: str) -> int:
    words = len(text[:2000].split())
    return words if text.isascii() else words + len(_UNSPACED.findall(text, 0, 2000)) // 2


def _is_prose(keys: KeyPath, text: str) -> bool:
    words = _count_words(text)
    name = folded(keys[-1])
    is_input = _INPUT.fullmatch(name) is not None
    is_formula = is_input and ("(" in text or "=" in text)
    if words < 2 and not is_formula:
        return False
    if _is_in_metadata(keys):
        return is_input and words >= _WORDS_IN_SENTENCE
    if _LABEL.fullmatch(name) or (not is_input and _DATE_OR_CITATION.fullmatch(text)):
        return words >= _WORDS_IN_LONG_LABEL
    is_sentence = words >= _WORDS_IN_SENTENCE and text[-1] in ".?!\u3002\uff1f\uff01"
    if is_input or is_sentence or "\n" in text or words >= _WORDS_IN_LONG_LABEL:
        return True
    return words >= _WORDS_IN_PROSE and not _is_heading(text)


def _is_heading(text: str) -> bool:
    """Whether most of its words are capitalised, as a book's, a chapter's or a firm's name is."""
    words = text.split()
    return 2 * sum(word.istitle() for word in words) > len(words)


def _is_short_content(keys: KeyPath, text: str, columns: Columns) -> bool:
    """Whether a few words may be a hint, an option or a context, and are no id or label.

    Where the name does not tell, the file's first rows do: labels repeat, and content does not.
    """
    if _is_clue(keys):
        return True
    if _is_label(keys) or _IDENTIFIER.fullmatch(text, 0, 200):
        return False
    if ".".join(keys) in columns.context.file.scan.class_names:
        return False
    distinct, total = columns.context.of_first_rows(_count_values).get(keys, (1, 1))
    # One or two single words are too few to show whether they repeat.
    return distinct > _MOST_DISTINCT * total and (distinct > 2 or _count_words(text) > 1)


def _count_values(rows: Iterable[Columns]) -> dict[KeyPath, tuple[int, int]]:
    """For each key at any depth, how many different texts the rows have there, and how many."""
    counts: dict[KeyPath, Counter[int]] = defaultdict(Counter)
    for row in rows:
        for name, cell in dict.items(row.tracked):
            for keys, leaf in _leaves((name,), cell):
                if leaf:
                    counts[keys][hash(leaf)] += 1
    return {keys: (len(each), each.total()) for keys, each in counts.items()}


@lru_cache(1024)
def _is_in_metadata(keys: KeyPath) -> bool:
    return any(_METADATA.fullmatch(folded(key)) for key in keys)


@lru_cache(1024)
def _is_clue(keys: KeyPath) -> bool:
    return bool(_CLUE.fullmatch(folded(keys[-1]))) and not _is_in_metadata(keys)


@lru_cache(1024)
def _is_label(keys: KeyPath) -> bool:
    name = folded(keys[-1])
    return bool(_LABEL.fullmatch(name) or _SHORT_LABEL.fullmatch(name)) or _is_in_metadata(keys)


def _is_lost_media(path: KeyPath, value: Any, row: Row, trajectory: Trajectory) -> bool:
    key = folded(path[-1])
    if is_media_column(key):
        return _is_other_media(path, value, row, trajectory)
    if _MEDIA_ID.fullmatch(key):
        return not any(images_of(trajectory.turns))
    for keys, leaf in _leaves(path, value):
        if isinstance(leaf, bytes) and _MEDIA_BYTES.match(leaf):
            return True
        if isinstance(leaf, str) and len(keys) == 1 and "." in leaf and media_kind(leaf[-8:]):
            return not (_ORIGIN.fullmatch(key) and _is_whole(trajectory))
    return False


def _is_whole(trajectory: Trajectory) -> bool:
    """Whether it has its image, or is a text too long for a caption: a path is then its origin."""
    if trajectory.kind == "text":
        return any(len(text) > _MAX_CAPTION_LENGTH for _, text in _texts_by_role(trajectory))
    return any(images_of(trajectory.turns))


# Values that would change the target or its loss


def _check_target(
    path: KeyPath, value: Any, row: Row, columns: Columns, trajectory: Trajectory
) -> None:
    def refuse(harm: str, kind: str) -> NoReturn:
        name = _name_of(path)
        shown = "bytes" if isinstance(value, bytes) else excerpt(value)[:60]
        raise BadRow(f"{name} ({shown}) {harm}: --ignore {name} builds without it", kind)

    key = path[-1].lower()
    is_nested = len(path) > 1
    is_chat = trajectory.kind in CHAT_KINDS
    has_loss = trajectory.kind in ("trajectory", "pair")
    parts = (part for turn in trajectory.turns for part in turn.parts)

    if has_loss and _is_loss_mask(key, value, is_nested):
        harm = "is a mask that cannot be applied, so the wrong text may get loss"
        refuse(harm, RejectKind.LOSS_MASK)
    if _RANGE.fullmatch(key) and any(isinstance(part, Video) for part in parts):
        refuse("is a range of the video, and frames would come from all of it", "unused range")
    # `K` is the first letter that no column is read for.
    if is_chat and (_OPTIONS.fullmatch(key) or (path == ("K",) and "J" in row)):
        refuse("has options that would be left out of the question", RejectKind.ANSWER_OPTIONS)
    is_verdict = _VERDICT.fullmatch(key) and (is_nested or not key.endswith(("score", "rank")))
    if is_chat and is_verdict and _has_unequal_answers(columns):
        harm = "may say which of the answers is right, and the most frequent would be learnt"
        refuse(harm, RejectKind.ANSWER_OPTIONS)
    # ms-swift fills these tags from `objects`.
    if key == "objects" and any(_GROUNDING_TAG.search(t) for _, t in _texts_by_role(trajectory)):
        cause = "objects is not filled in for <bbox> and <ref-object>: write them into the text"
        raise BadRow(cause, "unused objects")
    # A pair's own label is not KTO's.
    if has_loss and (is_nested or trajectory.kind != "pair") and _is_false_kto_label(key, value):
        refuse("marks the response undesirable, and it would be trained on", RejectKind.NO_RESPONSE)


def _has_unequal_answers(columns: Columns) -> bool:
    """Whether the answer is one of several that all differ, which may be options or rivals."""
    answers = [] if columns.has("answer") else as_list(from_json(columns.peek("answers")))
    return len(set(map(str, answers))) == len(answers) > 1


def _is_loss_mask(key: str, value: Any, is_nested: bool) -> bool:
    certainly_a_mask = _MASK.fullmatch(key) is not None
    if key not in MASK_KEYS:
        return certainly_a_mask or (is_nested and bool(_NESTED_MASK.fullmatch(key)))
    truth = as_bool(value)
    if truth is MASK_KEYS[key]:
        return False  # it only asks for loss, which many tools write on users' turns too
    # A row's own `weight` or `loss` is as often a score.
    may_be_a_score = truth is None and not isinstance(value, list)
    return certainly_a_mask or not may_be_a_score


def _is_other_media(path: KeyPath, value: Any, row: Row, trajectory: Trajectory) -> bool:
    """Rows often keep the name of a file beside its bytes, or the same cell in two columns."""
    if not isinstance(value, str | bytes | list | dict):
        return False
    if _LOCATION.fullmatch(path[-1].lower()) and any(images_of(trajectory.turns)):
        return False
    other_media = (row[name] for name in row if name != path[0] and is_media_column(name))
    return all(as_list(cell) != as_list(value) for cell in other_media)


def _is_false_kto_label(key: str, value: Any) -> bool:
    if key == "kto_tag":
        return as_bool(value) is False
    # A number or a `no` under `label` is more likely a class.
    return key in ("label", "correct", "is_correct") and str(value).lower() == "false"


# Likely mistakes in the texts that were used


def check_texts(trajectory: Trajectory, has_media: bool, ignore: Collection[str]) -> None:
    """Raises `BadRow` for a marker with no media, or a list that was saved as its text.

    `has_media` is whether any row of the file may have some.
    """

    def refuse(kind: str, cause: str) -> None:
        if not is_ignored(kind, ignore):
            raise BadRow(f"{cause}. If it is meant as text, add --ignore '{kind}'", kind)

    texts = [(role, text) for role, text in _texts_by_role(trajectory) if role != "tool"]
    has_images = any(images_of(trajectory.turns))
    # An edit's `input` and `output` may be paths, which would pass for a question and its answer.
    last_lines = [text.rpartition("\n")[2] for _, text in texts[-2:]]
    if sum(" " not in line and "." in line and bool(media_kind(line)) for line in last_lines) == 2:
        refuse(_PATHS, "prompt and answer are paths: give --format edit, and --column for each")
    for role, text in texts:
        for marker in islice(ANY_MARKER.finditer(text), _MAX_MARKERS) if "<" in text else ():
            # An image stands where its number is first named.
            refers_back = has_images and NUMBERED.fullmatch(marker[0])
            if not refers_back and _is_placeholder(marker, role, has_media or has_images):
                refuse(_PLACEHOLDERS, f"the row has nothing to put at {excerpt(marker[0])}")
        is_list = text.startswith(("['", "{'")) and text.endswith(("']", "}"))
        if is_list and role == "assistant":
            is_list = not any(_ASKS_FOR_A_LIST.search(t) for r, t in texts if r != "assistant")
        if (is_list and role in ("assistant", "caption")) or _PRINTED_CHAT.match(text):
            refuse(_PRINTED, f"{excerpt(text)[:80]} is a list or a chat that was saved as its text")


def _texts_by_role(trajectory: Trajectory) -> Iterator[tuple[str, str]]:
    """Its texts and thoughts, each with its turn's role; or with `caption`, or `document`."""
    yield from (("caption", caption) for caption in trajectory.captions)
    is_document = trajectory.kind in ("text", "document")
    for turn in (*trajectory.turns, *trajectory.rejected):
        role = "document" if is_document else turn.role
        yield from ((role, text) for text in filter(None, map(text_of, turn.parts)))


def _is_placeholder(marker: re.Match[str], role: str, has_media: bool) -> bool:
    """Whether a marker stands for media, and is not HTML, code or a word that is talked about."""
    text = marker.string
    start, end = marker.span()
    is_markup = f"</{marker[0][1:]}" in text or text.count("```", 0, start) % 2 == 1
    is_quoted = text[start - 1 : start] + text[end : end + 1] in ("``", "''", '""')
    if is_markup or is_quoted or _MENTION.match(text, end):
        return False
    starts_line = text[start - 1 : start] in ("", "\n")
    ends_line = text[end : end + 1] in ("", "\n")
    if role in ("user", "caption"):
        return has_media or starts_line or ends_line or marker[0] not in ("<video>", "<audio>")
    # As in `docker pull <image>`, unless this file's answers may be pictures.
    return (starts_line and ends_line) or (has_media and role == "assistant")


def likely_mistakes(trajectory: Trajectory) -> Iterator[Notice]:
    if trajectory.rejected:
        chosen = trajectory.turns[first_trained(trajectory.turns) :]
        if _comparable(chosen) == _comparable(trajectory.rejected):
            remedy = "they teach no preference: take those rows out"
            yield Notice("pairs whose chosen equals rejected", remedy)


def _comparable(turns: Sequence[MediaTurn]) -> list[Any]:
    """The turns with each image as its content, since equal images may have different names."""
    return [
        (turn.role, [content_of(part) if isinstance(part, Still) else part for part in turn.parts])
        for turn in turns
    ]
