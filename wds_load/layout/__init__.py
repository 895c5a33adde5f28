"""Turns to token ids, loss spans and transitions. Shared by the builder, views and inspector."""
