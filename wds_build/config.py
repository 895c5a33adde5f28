"""`BuildConfig`: every option of a build, each declared once.

To add an option, add a field here and read it where it is needed. From that one declaration come
its flag and `--help` (`cli.py`), its keyword of `build()`, the JSON that child processes get, the
settings that a dataset stores and that resuming compares, and what a rewrite inherits. The options
that choose a sample's split are inherited fields, which `pipeline/splits.py` declares.
"""

# ruff: noqa: RUF009 (`option` returns a dataclass field)

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from wds_build.media.video import DEFAULT_FRAMES
from wds_build.options import (
    Affects,
    Group,
    Inherit,
    Option,
    as_paths,
    name_of,
    option,
    options_of,
    parse_colour,
    parse_column_mapping,
    parse_name,
    parse_part,
    parse_rate,
    parse_sizes,
    parse_task_counts,
    parse_template_variable,
    sizes_in,
)
from wds_build.pipeline.splits import SplitOptions, SplitSettings, parse_split_of
from wds_build.readers.id_file import parse_document_end
from wds_build.rows.chat.conversation import optional_columns
from wds_build.rows.formats import FORMATS, format_name
from wds_build.rows.plugin import code_digest
from wds_load.errors import UsageError
from wds_load.format.manifest import FLOAT_TYPES
from wds_load.layout.settings import (
    IMAGE_PAD,
    TEMPLATES,
    VISION_END,
    VISION_START,
    LayoutSettings,
)
from wds_load.terminal import parse_size, positive

DEFAULT_CAP = 960
# A GPU needs large passes to be busy; a CPU is faster while a pass stays near its caches.
GPU_PATCH_BUDGET = 32768
CPU_PATCH_BUDGET = 4096
# These optional columns only ever make a row bad, so ignoring one changes no sample.
_COLUMNS_IN_NO_SAMPLE = ("label", "kto_tag", "audio", "audios")


# A table reads best with each entry on few lines.
# fmt: off
@dataclass(frozen=True, kw_only=True)
class BuildConfig(SplitOptions):
    """One build's options. `from_options` makes one from what a user gave, and checks it.

    `vision` and `template` may be `None` here. The `Model`'s own config has them resolved.
    """

    #: A list of locations, or rows in memory.
    source: Any = None
    out: str = ""
    #: The options that the user gave. A rewrite inherits the others.
    given: frozenset[str] = frozenset()

    model: str | None = option(
        None, Group.COMMON, Affects.TOKENS,
        "a Hub name or a folder; or builtin, which needs no download",
        by_content=True)
    dry_run: bool = option(
        False, Group.COMMON, Affects.NOTHING,
        "report bad rows, lengths and the size to expect; load no weights, write nothing",
        exclusive="mode")
    on_error: str = option(
        "stop", Group.COMMON, Affects.INPUT,
        "at a bad row: stop (default), or list it in OUT/rejects.jsonl and go on",
        choices=("stop", "skip"))
    columns: tuple[tuple[str, str], ...] = option(
        (), Group.COMMON, Affects.ROWS,
        "read a column under another name, as answer=reward.truth; may be repeated",
        parse=parse_column_mapping, metavar="NAME=YOURS", repeated=True, singular="column",
        store=lambda config: dict(sorted(config.columns)))
    keep_columns: tuple[str, ...] = option(
        (), Group.COMMON, Affects.ROWS,
        "keep this column's value with each sample; may be repeated",
        parse=parse_name, metavar="NAME", repeated=True, singular="keep_column",
        store=lambda config: sorted(set(config.keep_columns)) or None)
    media_root: str | None = option(
        None, Group.COMMON, Affects.INPUT,
        "where the paths in rows start, and must stay (default: the data file's folder)",
        metavar="FOLDER")
    max_sequence_length: int = option(
        32768, Group.COMMON, Affects.TOKENS, "the longest sample (default 32768)",
        parse=positive, metavar="TOKENS", inherit=Inherit.LARGEST_OF_ALL)
    append: bool = option(
        False, Group.COMMON, Affects.INPUT, "add SOURCE's new files to a finished dataset")
    reuse: str | None = option(
        None, Group.COMMON, Affects.INPUT,
        "take the codes of unchanged images from this dataset; with no --model, its flags too",
        metavar="OLD")

    strict: bool = option(False, Group.CHECKS, Affects.INPUT, "a row with a notice is a bad row")
    expect: tuple[tuple[str, int], ...] = option(
        (), Group.CHECKS, Affects.NOTHING, "fail unless these tasks have exactly that many samples",
        parse=parse_task_counts, metavar="TASK=N,...", repeated=True)
    limit: int | None = option(
        None, Group.CHECKS, Affects.SHARDS, "build only the first N rows of each task",
        parse=positive, metavar="N", inherit=Inherit.NEVER)
    verify: bool = option(
        False, Group.CHECKS, Affects.NOTHING, "prove that OUT came from SOURCE's rows",
        exclusive="mode")
    repair: bool = option(
        False, Group.CHECKS, Affects.NOTHING, "build OUT's missing or damaged shards again",
        exclusive="mode")

    #: A name, or a function.
    format: Any = option(
        None, Group.ROWS, Affects.ROWS,
        f"{', '.join(FORMATS)}, or package.module:function (default: told from the columns)",
        takes_objects=True, store=lambda config: config.format_name)
    join: tuple[str, ...] = option(
        (), Group.ROWS, Affects.SHARDS,
        "add the columns of this parquet file, by bound_id; may be repeated",
        metavar="FILE", repeated=True, by_content=True)
    join_on: str | None = option(
        None, Group.ROWS, Affects.SHARDS,
        "match the rows of --join by this kept column, or by the rows' own pid or id",
        parse=parse_name, metavar="COLUMN", inherit=Inherit.NEVER)
    prompts_only: bool = option(
        False, Group.ROWS, Affects.ROWS,
        "for RL and evaluation: end each chat on its prompt, and keep any answer as text",
        store=lambda config: config.prompts_only or None, for_samples=True, lasting=True)
    generate_images: bool = option(
        False, Group.ROWS, Affects.ROWS,
        "the images of interleaved documents are generated, with loss (default: given)",
        store=lambda config: config.generate_images or None, lasting=True)
    #: Not stored, except the columns that are `unread`, which `stored_row_settings` adds.
    ignore: tuple[str, ...] = option(
        (), Group.ROWS, Affects.INPUT,
        "give no notice for this unused column, or of this kind; may be repeated",
        parse=parse_name, metavar="NAME", repeated=True)
    skip_files: tuple[str, ...] = option(
        (), Group.ROWS, Affects.INPUT, "leave out these files of SOURCE; may be repeated",
        parse=parse_name, metavar="GLOB", repeated=True, singular="skip_file")
    split_of: tuple[tuple[str, str], ...] = option(
        (), Group.SPLITS, Affects.ROWS,
        "the split of these files, or of this value of a column split; may be repeated",
        parse=parse_split_of, metavar="GLOB=SPLIT", repeated=True,
        store=lambda config: [list(pair) for pair in config.split_of] or None)
    source_root: str | None = option(
        None, Group.ROWS, Affects.ROWS, "the folder from which ids take their paths",
        metavar="FOLDER", by_content=True)
    task: str | None = option(
        None, Group.ROWS, Affects.ROWS, "the task of every row (default: the file's first folder)",
        parse=parse_name, metavar="NAME", exclusive="task", for_samples=True)
    task_column: str | None = option(
        None, Group.ROWS, Affects.ROWS, "the column that has a row's task",
        parse=parse_name, metavar="COLUMN", exclusive="task")
    allow_urls: bool = option(
        False, Group.ROWS, Affects.INPUT, "fetch images and videos that rows name by URL")
    id_type: str | None = option(
        None, Group.ROWS, Affects.ROWS, "of the ids in a .bin file (default: told from its bytes)",
        choices=("uint8", "uint16", "uint32", "int32", "int64"))
    document_end: str | None = option(
        None, Group.ROWS, Affects.ROWS,
        "the id that ends a document in a file of ids, or none (default: the end token)",
        parse=parse_document_end, metavar="ID")
    frames: int | None = option(
        None, Group.ROWS, Affects.ROWS,
        f"a video's frames, spread evenly (default: Qwen-VL's own, else {DEFAULT_FRAMES})",
        parse=positive, metavar="N")
    fps: float | None = option(
        None, Group.ROWS, Affects.ROWS, "take frames at this rate from the start, up to --frames",
        parse=parse_rate)

    #: Conditions as texts, or pyarrow's filters.
    where: Any = option(
        None, Group.DATASETS, Affects.SELECTION,
        "keep the samples whose columns meet this, as 'difficulty>=3'; may be repeated",
        metavar="CONDITION", repeated=True, takes_objects=True, by_content=True)
    #: This and `exclude` are a file, or a list of ids.
    subset: Any = option(
        None, Group.DATASETS, Affects.SELECTION,
        "keep the samples that it lists by bound id; with --verify, check its copied rows too",
        metavar="FILE", takes_objects=True, by_content=True)
    exclude: Any = option(
        None, Group.DATASETS, Affects.SELECTION,
        "leave out the samples that this subset file lists by bound id",
        metavar="FILE", takes_objects=True, by_content=True)
    dedupe: bool = option(
        False, Group.DATASETS, Affects.SELECTION,
        "keep one of the samples with equal content",
        store=lambda config: config.dedupe or None)
    decontaminate: tuple[str, ...] = option(
        (), Group.DATASETS, Affects.SELECTION,
        "leave out samples whose given image or prompt is in this one; may be repeated",
        metavar="DATASET", repeated=True, by_content=True)
    new_ids: bool = option(
        False, Group.DATASETS, Affects.SELECTION, "give a new id to a sample whose own is taken",
        store=lambda config: config.new_ids or None)
    drop_filters: bool = option(
        False, Group.DATASETS, Affects.INPUT,
        "with --reuse: leave out only what --exclude took out of OLD, not what its filters did. "
        "Also go on where an earlier release did not record what it took out")

    vision: str | None = option(
        None, Group.IMAGES, Affects.IMAGES,
        "store images as codes, as PNG and JPEG bytes, or refuse them (default: the model's)",
        choices=("codes", "pixels", "none"), inherit=Inherit.NEVER)
    encoder: str | None = option(
        None, Group.IMAGES, Affects.IMAGES,
        "if not the model's own: builtin, a checkpoint or package.module:factory; "
        "or stored, to keep a built dataset's codes",
        by_content=True)
    code_type: str | None = option(
        None, Group.IMAGES, Affects.IMAGES,
        "how to store codes that are floats (default: as the encoder says; float16 for a VAE)",
        choices=tuple(FLOAT_TYPES))
    keep_images: bool = option(
        False, Group.IMAGES, Affects.SHARDS, "store the images beside their codes (default: no)",
        negatable=True)
    store_as: str = option(
        "png", Group.IMAGES, Affects.IMAGES,
        "how to store an image that the build has changed: png (default), or the smaller jpeg",
        choices=("png", "jpeg"),
        store=lambda config: None if config.store_as == "png" else config.store_as)
    max_long_edge: int | None = option(
        None, Group.IMAGES, Affects.IMAGES,
        f"shrink larger images (default {DEFAULT_CAP}; no cap with --vision pixels)",
        parse=positive, metavar="PIXELS", store=lambda config: config.cap, inherit=Inherit.LARGEST)
    overflow: str = option(
        "shrink", Group.IMAGES, Affects.TOKENS,
        "for a longer sample: try smaller images (default), or cut the completion's end",
        choices=("shrink", "truncate"))
    processor_options: tuple[tuple[str, Any], ...] = option(
        (), Group.IMAGES, Affects.IMAGES,
        "an argument of the model's image processor, such as do_pan_and_scan=true; may be repeated",
        parse=parse_template_variable, metavar="NAME=VALUE", repeated=True,
        singular="processor_option", spell=json.dumps,
        store=lambda config: sorted(config.processor_options) or None)
    crop: int | str | None = option(
        None, Group.IMAGES, Affects.IMAGES,
        "fill a square (512) with each image's centre or, of a list (256x384,320x320,384x256), "
        "the size nearest its shape", parse=parse_sizes, metavar="WIDTHxHEIGHT,...", joined_by=",")
    canvas: int | None = option(
        None, Group.IMAGES, Affects.IMAGES, "fit generated images on this square",
        parse=positive, metavar="PIXELS")
    canvas_background: tuple[int, int, int] = option(
        (128, 128, 128), Group.IMAGES, Affects.IMAGES,
        "a grey level, R,G,B, #rrggbb or a name (default 128)",
        parse=parse_colour, metavar="COLOUR", joined_by=",")
    shard_size: int = option(
        256_000_000, Group.IMAGES, Affects.SHARDS, "default 256MB",
        parse=parse_size, metavar="BYTES", inherit=Inherit.LARGEST)

    template: str | None = option(
        None, Group.LAYOUT, Affects.TOKENS,
        "model (the checkpoint's own), FILE.jinja, chatml, or for base models raw or plain "
        "(default: model, but chatml with codes)",
        by_content=True)
    template_options: tuple[tuple[str, Any], ...] = option(
        (), Group.LAYOUT, Affects.TOKENS,
        "a variable of the chat template, such as enable_thinking=false; may be repeated",
        parse=parse_template_variable, metavar="NAME=VALUE", repeated=True,
        singular="template_option", spell=json.dumps, by_content=True)
    loss_on: str | None = option(
        None, Group.LAYOUT, Affects.TOKENS,
        "a chat's answers: all in one sample, the last, or each in its own (default: each where "
        "the template drops earlier thoughts, else all)", choices=("all", "last", "each"))
    system_prompt: str = option(
        LayoutSettings.system_prompt, Group.LAYOUT, Affects.TOKENS,
        "for rows with none of their own (default: none)", metavar="TEXT")
    scaffold: str = option(
        LayoutSettings.scaffold, Group.LAYOUT, Affects.TOKENS,
        f"what announces a generated image (default {LayoutSettings.scaffold!r})", metavar="TEXT")
    separator: str = option(
        LayoutSettings.separator, Group.LAYOUT, Affects.TOKENS,
        "between the pieces of a response (default: nothing)", metavar="TEXT")
    answer_wrapper: str = option(
        LayoutSettings.answer_wrapper, Group.LAYOUT, Affects.TOKENS,
        "such as '<answer>{answer}</answer>'", metavar="TEXT")
    allow_tokens: tuple[str, ...] = option(
        (), Group.LAYOUT, Affects.TOKENS,
        "where a row spells this added token, it means the token; may be repeated",
        metavar="TOKEN", repeated=True, singular="allow_token", lasting=True)
    add_control_tokens: bool = option(
        False, Group.LAYOUT, Affects.TOKENS,
        "append the control tokens that the tokenizer lacks (default: no)", negatable=True)

    image_start: str | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS,
        f"before an image; may hold {{rows}} and {{cols}} (default {VISION_START})",
        metavar="TOKENS")
    image_end: str | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS, f"after an image (default {VISION_END})",
        metavar="TOKENS")
    image_placeholder: str | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS, f"at each position (default {IMAGE_PAD})",
        metavar="TOKEN")
    row_end: str | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS, "after each row of codes (default: nothing)",
        metavar="TOKEN")
    last_row_end: bool | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS,
        "write --row-end after the last row too (default), or only between rows", negatable=True)
    image_end_loss: bool | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS,
        "train on the end of a generated image and of each of its rows (default: no)",
        negatable=True)
    code_offset: int | None = option(
        None, Group.IMAGE_TOKENS, Affects.TOKENS,
        "write index codes into input_ids and labels, starting at this id", parse=int, metavar="ID")

    device: str | None = option(
        None, Group.HARDWARE, Affects.NOTHING,
        "cpu, cuda, cuda:N or a list, a process for each (default: every GPU)", joined_by=",")
    dtype: str | None = option(
        None, Group.HARDWARE, Affects.IMAGES,
        "the encoder's (default: bfloat16 if the GPUs have it, else float32; or as before)",
        choices=("float32", "bfloat16"), inherit=Inherit.NEVER)
    patch_budget: int | None = option(
        None, Group.HARDWARE, Affects.NOTHING,
        f"patches in a pass (default {GPU_PATCH_BUDGET} on a GPU, else {CPU_PATCH_BUDGET})",
        parse=positive, metavar="N")
    workers: int | None = option(
        None, Group.HARDWARE, Affects.NOTHING,
        "threads that prepare images, in each process (default: its share of the cores)",
        parse=positive, metavar="N")
    part: tuple[int, int] | None = option(
        None, Group.HARDWARE, Affects.NOTHING,
        "do only part I (from 0) of N (default: as a Slurm job array says, or all)",
        parse=parse_part, metavar="I/N", joined_by="/", exclusive="share")
    #: An address, or a `distributed.Client`.
    scheduler: Any = option(
        None, Group.HARDWARE, Affects.NOTHING,
        "build on the Dask cluster that has this scheduler, as tcp://HOST:8786",
        parse=parse_name, metavar="ADDRESS", takes_objects=True, exclusive="share")
    # fmt: on

    @classmethod
    def options(cls, *affects: Affects) -> list[Option]:
        """The declared options, in order: all, or those with one of these effects."""
        config_class: type = cls  # mypy doubts that `type[BuildConfig]` is hashable
        return [each for each in options_of(config_class) if not affects or each.affects in affects]

    @classmethod
    def from_options(cls, source: Any, out: Any, raw: Mapping[str, Any]) -> "BuildConfig":
        """The config for flags' texts or keywords' values. A value of `None` is not given."""
        by_keyword = {each.name: each for each in cls.options()}
        by_keyword |= {each.singular: each for each in cls.options() if each.singular}
        values: dict[str, Any] = {}
        exclusive: dict[str, Option] = {}
        for keyword, value in raw.items():
            if keyword not in by_keyword:
                message = f"build has no argument {keyword}: they are the flags of wds-build"
                raise UsageError(message)
            if value is None:
                continue
            declared = by_keyword[keyword]
            value = declared.convert(value)
            if declared.exclusive and not declared.is_default(value):
                first = exclusive.setdefault(declared.exclusive, declared)
                if first is not declared:
                    message = f"argument {declared.flag}: not allowed with argument {first.flag}"
                    raise UsageError(message)
            if declared.name in values:  # under its singular and its plural
                value = values[declared.name] + value
            values[declared.name] = value
        source = as_paths(source) or source
        return cls(source=source, out=os.fspath(out), given=frozenset(values), **values)

    def given_values(self, *affects: Affects) -> dict[str, Any]:
        """The values that the user gave: all, or those of the options with one of these effects."""
        names = (each.name for each in self.options(*affects))
        return {name: getattr(self, name) for name in names if name in self.given}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "BuildConfig":
        """The config with these stored values, for the options that are neither given nor set."""
        changes: dict[str, Any] = {}
        for each in self.options():
            value = defaults.get(each.name)
            is_open = each.name not in self.given and each.is_default(getattr(self, each.name))
            if is_open and value is not None:
                changes[each.name] = tuple(value) if isinstance(value, list) else value
        return replace(self, **changes)

    # For other processes.

    @property
    def is_portable(self) -> bool:
        """Whether another process can use it: no row, option or file is only in this one."""
        objects = (each.is_object(getattr(self, each.name)) for each in self.options())
        return bool(self.locations) and not any(objects) and "memory://" not in self.to_json()

    def to_json(self) -> str:
        # Not msgspec's encoder, which refuses a path that is not UTF-8.
        return json.dumps(dataclasses.asdict(self) | {"given": sorted(self.given)})

    @classmethod
    def from_json(cls, text: str) -> "BuildConfig":
        return msgspec.convert(json.loads(text), cls)

    # What a dataset stores. The options that `layout` has are stored there.

    def stored(self, *affects: Affects) -> dict[str, Any]:
        """The entries of a dataset's `settings` for the options with one of these effects."""
        return {
            each.name: each.store(self) if each.store else getattr(self, each.name)
            for each in self.options(*affects)
            if not each.by_content and each.name not in LAYOUT_OPTIONS
        }

    def stored_row_settings(self) -> dict[str, Any]:
        """The entries that say how rows are read, with two that follow from the options."""
        is_own_format = self.format and self.format_name not in FORMATS
        ignored = [name for name in self.unread if name not in _COLUMNS_IN_NO_SAMPLE]
        return self.stored(Affects.ROWS) | {
            "format_code": code_digest(self.format) if is_own_format else None,
            "ignore": ignored or None,
        }

    def stored_settings(self) -> dict[str, Any]:
        """The entries that every build stores. Its source adds its own."""
        of_samples = self.stored(Affects.IMAGES, Affects.TOKENS, Affects.SPLITS, Affects.SHARDS)
        return of_samples | self.stored_row_settings()

    # Values that follow from the options.

    @property
    def locations(self) -> list[str]:
        """SOURCE's paths or URLs. Empty for rows in memory."""
        return as_paths(self.source)

    @cached_property
    def layout(self) -> LayoutSettings:
        """The options that a loader needs too. Raises `UsageError` if they do not go together."""
        template = self.template or LayoutSettings.template
        return LayoutSettings(
            template=template if template in TEMPLATES else "file",
            **{name: getattr(self, name) for name in LAYOUT_OPTIONS},
        )

    @cached_property
    def splits(self) -> SplitSettings:
        """Raises `UsageError` if the fractions are wrong."""
        return SplitSettings.of(vars(self))

    @property
    def cap(self) -> int | None:
        """The limit on an image's long edge. By default only images stored as codes have one."""
        return self.max_long_edge or (DEFAULT_CAP if self.vision == "codes" else None)

    @cached_property
    def crop_sizes(self) -> list[tuple[int, int]]:
        """The widths and heights of `--crop`."""
        return sizes_in(str(self.crop)) if self.crop else []

    @property
    def stores_pixels(self) -> bool:
        return self.keep_images or self.vision == "pixels"

    @property
    def format_name(self) -> str | None:
        """A key of `FORMATS` or a user's `module:function`. `None` if the format is guessed."""
        return format_name(name_of(self.format)) if self.format else None

    @property
    def unread(self) -> list[str]:
        """The optional columns of a chat that `--ignore` names in full. A `*` drops none."""
        return optional_columns(self.ignore)


#: The options that pass as they are into `LayoutSettings`.
LAYOUT_OPTIONS = tuple(
    field.name
    for field in dataclasses.fields(LayoutSettings)
    if field.name not in ("template", "version")
)


def flag_of(setting: str) -> str:
    """A stored setting's name in messages."""
    flags = {each.name: each.flag for each in BuildConfig.options()}
    return flags.get(setting, "--" + setting.replace("_", "-"))
