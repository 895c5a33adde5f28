"""A checkpoint's tokenizer, loaded as transformers loads it. No code of the checkpoint's runs."""

import sys
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from wds_build.encoders.checkpoint import Checkpoint
from wds_load.errors import DatasetError
from wds_load.layout.vocabulary import Vocabulary, tokenizer_identity


def load_tokenizer(checkpoint: Checkpoint, hide_model_type: bool = False) -> Any:
    """Load by `AutoTokenizer`, which picks the class by the model's type.

    `hide_model_type` is for layout version 1, which loaded the tokenizer without it.
    """
    from transformers import CONFIG_MAPPING, AutoTokenizer, PretrainedConfig

    configs = checkpoint.configs
    # A tokenizer that names its class needs no model config, and UniAR's is unknown there.
    unknown = hide_model_type or configs["model"].get("model_type") not in CONFIG_MAPPING
    named = "tokenizer_class" in configs["tokenizer"]
    options = {"config": PretrainedConfig()} if named and unknown else {}
    try:
        loaded = AutoTokenizer.from_pretrained(
            checkpoint.location, trust_remote_code=False, **options
        )
    except (OSError, ValueError, TypeError, AttributeError, ImportError) as error:
        raise DatasetError(f"{checkpoint.location} has no usable tokenizer: {error}") from None
    if not hasattr(loaded, "backend_tokenizer"):
        raise DatasetError(
            f"{checkpoint.location} has no usable tokenizer: a {type(loaded).__name__} cannot be "
            "saved as a tokenizer.json"
        )
    return loaded


def vocabulary_of(loaded: Any, to_add: Sequence[str], stored: str | None) -> Vocabulary:
    """The tokenizer as a `Vocabulary`, with the tokens `to_add`.

    `stored` is the `tokenizer.json` of the build that this one continues, and is kept if
    equivalent.
    """
    tokenizer = Tokenizer.from_str(loaded.backend_tokenizer.to_str())
    if to_add:
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        if missing := [token for token in to_add if token not in present]:
            tokenizer.add_special_tokens(missing)
            size = tokenizer.get_vocab_size()
            print(f"added {' '.join(missing)}: the vocabulary size is now {size}", file=sys.stderr)
    ends = [i for i in (loaded.eos_token_id, loaded.sep_token_id) if i is not None]
    if not ends:
        raise DatasetError(f"the tokenizer of {loaded.name_or_path} has no end token")
    pad_id = ends[0] if loaded.pad_token_id is None else loaded.pad_token_id
    definition = tokenizer.to_str()
    if (
        stored
        and stored != definition
        and tokenizer_identity(stored) == tokenizer_identity(definition)
    ):
        definition = stored
    return Vocabulary(definition, pad_id=pad_id, eos_id=ends[0])


def bos_ids_of(loaded: Any) -> tuple[int, ...]:
    """The ids that the tokenizer puts before a text. Many name a BOS that they never write."""
    encoding = loaded.backend_tokenizer.encode("a")
    first = encoding.sequence_ids.index(0) if 0 in encoding.sequence_ids else 0
    return tuple(encoding.ids[:first])
