"""Words that are looked up give the tokens that the tokenizer gives the whole text."""

import json
import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split

from wds_load.layout.vocabulary import EncodeRequest, Vocabulary
from wds_load.layout.words import tokenises_by_word

QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_4O = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+(?i:'s|'t)?|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BITS = ["a", "The", "it's", "1234", "e\u0301", "\u0301", "你好", "😀", ".", "/", "\x1c", "\x85"]
BITS += ["\u00a0", "\u2000", "\r\n", "\n", "\t", "  ", *" " * 8]
rng = random.Random(0)
TEXTS = ["".join(rng.choices(BITS, k=rng.randint(1, 30))) for _ in range(600)]


def split_by(pattern, behavior="isolated"):
    bytes_only = ByteLevel(add_prefix_space=False, use_regex=False)
    return Sequence([Split(Regex(pattern), behavior), bytes_only])


GPT_2 = ByteLevel(add_prefix_space=False)
# The pre-tokenizer, the normalizer, and whether words may be looked up.
KINDS = {
    "GPT-2": (GPT_2, None, True),
    "SmolLM2": (Sequence([Digits(individual_digits=True), GPT_2]), None, True),
    "Qwen": (split_by(QWEN), normalizers.NFC(), True),
    "GPT-4o": (split_by(GPT_4O), None, True),
    "a space first": (ByteLevel(add_prefix_space=True), None, False),
    "no splitting": (ByteLevel(add_prefix_space=False, use_regex=False), None, False),
    "phrases": (split_by(QWEN.replace(r"?\p{L}+", r"?[\p{L} ]+")), None, False),
    "a space last": (split_by(QWEN.replace(r"\p{N}|", r"\p{N} ?|")), None, False),
    "merged pieces": (split_by(QWEN, "contiguous"), None, False),
    "stripping": (GPT_2, normalizers.Strip(), False),
    "SentencePiece": (Metaspace(split=False), None, False),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_offsets_are_the_tokenizers_own(kind, monkeypatch):
    # So that the cache is emptied several times.
    monkeypatch.setattr("wds_load.layout.words._MAX_CHARACTERS", 1500)
    pre_tokenizer, normalizer, is_looked_up = KINDS[kind]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    assert tokenises_by_word(json.loads(tokenizer.to_str())) == is_looked_up

    vocabulary = Vocabulary(tokenizer.to_str(), pad_id=0, eos_id=0)
    for first in range(0, len(TEXTS), 50):
        texts = ["", *TEXTS[first : first + 50]]
        requests = [EncodeRequest([text], at_start=True) for text in texts]
        for text, (ours,) in zip(texts, vocabulary.encode_batch(requests, False), strict=True):
            theirs = tokenizer.encode(text)
            assert ours.ids.tolist() == theirs.ids
            assert [*map(ours.characters, range(len(ours.ids)))] == theirs.offsets
