"""A mixture's order: which key has each slot, and which of its batches fills it.

A *slot* is a micro-step, in which every rank takes a batch of one key. With `global_batches` it is
one batch of an update. A key's *turn* is a slot that it has.

weights   each key's share at any step
schedule  the keys of the slots while the shares stay the same
places    how far a key has come, and its batches from there on
course    all keys' places at any slot, through changes of shares and retirements
updates   with `global_batches`, an update's batches and the rank that takes each
stages    the steps at which the shares change, for a report
state     where a mixture stands, as plain JSON
"""
