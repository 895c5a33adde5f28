"""Turns to token ids, loss spans and transitions. Shared by the builder, views and inspector.

assemble     the pure function from turns to a sequence; `disassemble` is its inverse
templates/   where roles, texts and images go: one module for each kind of template
images/      how an image becomes tokens: one module for each family of models
writer       what a template writes with; it notes where each part went
tape         text and control ids, tokenised together at the end
"""
