"""Turns what earlier releases stored into its present form, as it is read.

datasets  manifests
builds    the settings of a build that is resumed, appended to or rewritten
states    loader and mixture states, and the order that version 0.1 shuffled by
"""
