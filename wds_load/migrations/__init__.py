"""Turns what earlier releases stored into its present form, as it is read.

datasets  manifests
builds    what a rewrite needs that old datasets did not store, and which codes a build can reuse
states    loader and mixture states, and the order that version 0.1 shuffled by
"""
