"""Chats as users write them, stock templates, and transformers' own rendering as the reference."""

import json
import re

from tests.making import build
from tests.templates.stock import stock_templates
from wds_load import Dataset

# The files named `training` are trl's own patched copies.
STOCK = {f.stem: f for f in sorted(stock_templates().glob("*.jinja")) if "training" not in f.stem}
_TAG = (
    r"<[|\uff5c][^<>\s'\"{}+~]+?>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:think|tool_call|tool_response|start_of_turn|end_of_turn|end_of_utterance)>"
)

_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "forecast", "description": "The weather.", "parameters": _SCHEMA},
    }
]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(city, number=1):
    function = {"name": "forecast", "arguments": {"city": city}}
    return {"type": "function", "function": function, "id": f"callid00{number}"}


def result(content, number=1):
    fields = {"name": "forecast", "tool_call_id": f"callid00{number}"}
    return {"role": "tool", "content": content, **fields}


def every_tag():
    """What the stock templates' own tokenizers have as added tokens."""
    return sorted({tag for file in STOCK.values() for tag in re.findall(_TAG, file.read_text())})


def built(folder, rows, model, *flags):
    """The samples of those rows, in order. A list of messages stands for its row."""
    folder.mkdir(exist_ok=True)
    rows = [{"messages": row} if isinstance(row, list) else row for row in rows]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    samples = Dataset(build(folder / "rows.jsonl", folder / "out", *flags, model=model), split=None)
    return sorted(samples, key=lambda sample: sample.source["row"])


def reference(tokenizer, messages, template=None, **options):
    source = STOCK[template].read_text() if template else None
    return tokenizer.apply_chat_template(
        messages, chat_template=source, return_dict=True, **options
    )["input_ids"]


def taught(tokenizer, sample):
    """The text of each stretch that has loss."""
    ids, labels = sample.input_ids.tolist(), [*sample.labels.tolist(), -100]
    edges = [n for n in range(len(labels)) if (labels[n] < 0) != (labels[n - 1] < 0)]
    return [tokenizer.decode(ids[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)]
