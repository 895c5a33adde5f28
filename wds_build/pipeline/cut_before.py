"""Laying out anew a sample that an earlier build has truncated."""

from dataclasses import replace

import numpy as np

from wds_build.trajectory import BadRow
from wds_load.format.record import TokenSequence
from wds_load.format.sample import Sample
from wds_load.layout.truncate import truncate
from wds_load.layout.vocabulary import Vocabulary


def cut_as_before(laid: TokenSequence, before: Sample, vocabulary: Vocabulary) -> TokenSequence:
    """Cut `laid` where `before` was cut. A template's closing tokens would teach a stop there."""
    if not before.truncated_tokens:
        return laid
    ours, theirs = (
        max((part.span.end for part in side.parts if part.span.length), default=0)
        for side in (laid, before)
    )
    # Any that it had, such as the tag after a whole thought, it keeps.
    tails = laid.input_ids[ours:], before.stored_ids[theirs:]
    shared = min(map(len, tails))
    ours += int(np.append(tails[0][:shared] != tails[1][:shared], True).argmax())
    end = max([ours, *(extent.end for extent in laid.image_extents)])
    if (cut := truncate(laid, end, vocabulary)) is None:
        raise BadRow("nothing is left of the sample's answer to learn from", "no response")
    return replace(cut, cut=before.truncated_tokens)
