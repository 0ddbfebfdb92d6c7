"""ruda's own format."""

from .recorder import MsgpackRecorder as MsgpackRecorder
