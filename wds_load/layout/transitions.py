# MOVED
from wds_load.layout.writer import TransitionPiece as Piece
from wds_load.layout.writer import find_transitions as find_transitions
