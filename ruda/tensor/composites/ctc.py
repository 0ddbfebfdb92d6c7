"""Connectionist temporal classification: the sum over all alignments of frames with a target.

An alignment is a path through two states for each position in the target: its label, and the blank
before that. In each frame a path stays, or goes on to the next state, or skips a blank between two
labels that differ.

The forward pass adds up the paths into each state, as logarithms in float64, since those grow with
the time. It saves which share of each sum came from an earlier state. The backward pass sends a
probability of 1 back by those shares, which gives the chance of each state in each frame.

Frames past a sequence's end emit a certain blank, and one such frame is added to all of them. So
every whole path ends in the blank after the last label.

`ctc` takes what `nn.ctc_loss` does. The two passes inside it, `ctc_paths` and `ctc_occupancy`, have
the batch on axis 0 of every tensor, and take checked `labels`: the targets with one more column,
and with the blank as their padding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import dispatch, indexing, ops
from ..dtypes import FLOAT64, INT64
from ..functions import where, zero_padded
from ..ops import Op, composite
from ..sizes import as_float
from ..tensor import Tensor
from .scan import Body, Step, Value, apply_scan

_BAD_INPUT_LENGTH = "ctc_loss: input_lengths holds {index}, but log_probs has {last} frames"
_BAD_TARGET_LENGTH = "ctc_loss: target_lengths holds {index}, but targets has {last} columns"
_BAD_LABEL = "ctc_loss: targets holds {index}, but the classes are 0 to {last}"
_BLANK_LABEL = "ctc_loss: a target holds the blank among its first {index} labels; is blank= right?"


class Settings(NamedTuple):
    blank: int
    reduction: str
    zero_infinity: bool


def _places(size: int, like: Tensor) -> Tensor:
    """Unlike `Tensor.arange`, this lets one plan serve all sizes."""
    return dispatch.create(like.backend, ops.ARANGE, size=size)


def _checked(
    blank: int, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    (time, batch, classes), most = log_probs.shape, targets.shape[1]
    input_lengths = indexing.checked(_BAD_INPUT_LENGTH, input_lengths, time + 1, wrap=False)
    target_lengths = indexing.checked(_BAD_TARGET_LENGTH, target_lengths, most + 1, wrap=False)
    lengths = target_lengths._reshape((batch, 1))
    is_real = _places(most + 1, targets) < lengths
    labels = where(is_real, zero_padded(targets.astype(INT64), [(0, 0), (0, 1)]), blank)
    # These zeros are added because a plan drops a check whose result is not used.
    zeros = indexing.checked(_BLANK_LABEL, where(is_real & (labels == blank), lengths, 0), 1)
    labels = indexing.checked(_BAD_LABEL, labels + zeros, classes, wrap=False)
    return labels, input_lengths, target_lengths


def _from_before(x: Tensor, first: float) -> Tensor:
    """Each position of [batch, positions] takes the value of the one before it."""
    return where(_places(x.shape[1], x) == 0, first, zero_padded(x[:, :-1], [(0, 0), (1, 0)]))


def _rows(labels: Tensor, classes: int) -> Tensor:
    """Where each label is in a table of [batch · classes, time]."""
    return labels + _places(labels.shape[0], labels).expand_dims(1) * classes


def _is_frame(time: int, input_lengths: Tensor) -> Tensor:
    return (_places(time, input_lengths).expand_dims(1) < input_lengths).expand_dims(2)


def _joined(staying: Tensor, arriving: Tensor) -> tuple[Tensor, Tensor]:
    """ln(eˢ + eᵃ), and the share of eᵃ in that sum. -inf is never subtracted from itself."""
    odds = staying - where(staying == -math.inf, 0.0, arriving)
    is_less = odds < 0.0
    small = where(is_less, odds, -odds).exp()
    total = where(is_less, arriving, staying) + small.log1p()
    return total, where(is_less, 1.0, small) / (small + 1.0)


def _ctc_step(
    blanks: Tensor, labels: Tensor, emitted: Tensor, blank: Tensor, repeats: Tensor
) -> tuple[Tensor, ...]:
    to_blanks, into_blanks = _joined(blanks, _from_before(labels, -math.inf))
    to_labels, into_labels = _joined(labels, where(repeats, blanks, to_blanks))
    shares = into_blanks.astype(emitted.dtype), into_labels.astype(emitted.dtype)
    return to_blanks + blank, to_labels + emitted, *shares


def _ctc_step_back(
    blanks: Tensor, labels: Tensor, into_blanks: Tensor, into_labels: Tensor, repeats: Tensor
) -> tuple[Tensor, ...]:
    """From the chances of the states after a frame to those before it, as carries and outputs."""
    entering = labels * into_labels
    blanks = blanks + where(repeats, 0.0, entering)
    leaving = blanks * into_blanks
    blanks = blanks - leaving + where(repeats, entering, 0.0)
    labels = labels - entering + zero_padded(leaving[:, 1:], [(0, 0), (0, 1)])
    return blanks, labels, blanks, labels


def _scan(
    step: Op, start: Sequence[Tensor], frames: Sequence[Tensor], labels: Tensor, reverse: bool
) -> tuple[Tensor, ...]:
    """A loop of `step`, which has two carries, two inputs for each frame, and two outputs."""
    repeats = labels == _from_before(labels, -1)  # where a path cannot skip the blank
    inputs, outputs = tuple(map(Value, range(5))), tuple(map(Value, range(5, 9)))
    forms = tuple((labels.shape, x.dtype) for x in (*start, *frames))
    body = Body(inputs, (Step(outputs, step, inputs, ()),), outputs, forms, carries=2, sequences=2)
    return apply_scan([*start, *frames, repeats], body, reverse)


def _ctc_paths(
    log_probs: Tensor, labels: Tensor, input_lengths: Tensor, target_lengths: Tensor
) -> tuple[Tensor, ...]:
    """The logarithm of each target's probability. Then, as [batch, time + 1, positions] for the
    blanks and for the labels, the share of the paths into a state that came from another one."""
    (batch, time, classes), dtype = log_probs.shape, log_probs.dtype
    table = log_probs.swapaxes(1, 2)._reshape((batch * classes, time))
    emitted = dispatch.apply(ops.TAKE, table, _rows(labels, classes)).transpose(2, 0, 1)
    emitted = zero_padded(emitted, [(0, 1), (0, 0), (0, 0)])
    is_frame = _is_frame(time + 1, input_lengths)
    frames = where(is_frame, emitted, -math.inf), where(is_frame, emitted[..., -1:], 0.0)
    places = _places(labels.shape[1], labels)
    nowhere = Tensor.full(labels.shape, -math.inf, labels.backend, FLOAT64)
    start = where(places == 0, 0.0, nowhere), nowhere
    blanks, _, *shares = _scan(CTC_STEP, start, frames, labels, reverse=False)
    totals = where(places == target_lengths.expand_dims(1), blanks, 0.0).sum(1)
    return totals.astype(dtype), *(x.swapaxes(0, 1) for x in shares)


def _ctc_occupancy(
    scale: Tensor,
    into_blanks: Tensor,
    into_labels: Tensor,
    labels: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    classes: int,
) -> Tensor:
    """[batch, time, classes]: the chance that a frame emits a class, given the target, times the
    sequence's `scale`."""
    (batch, width), time = labels.shape, into_blanks.shape[1] - 1
    places, shares = _places(width, labels), [x.swapaxes(0, 1) for x in (into_blanks, into_labels)]
    end = (places == target_lengths.expand_dims(1)).astype(scale.dtype)
    start = end, end.zeros_like()
    *_, in_blanks, in_labels = _scan(CTC_STEP_BACK, start, shares, labels, reverse=True)
    chances = where(places == width - 1, in_blanks.sum(2, keepdims=True), in_labels)[1:]
    scaled = where(_is_frame(time, input_lengths), chances * scale.expand_dims(1), 0.0)
    rows, shape = _rows(labels, classes), (batch * classes, time)
    table = dispatch.apply(ops.ADD_ROWS, scaled.transpose(1, 2, 0), rows, shape=shape)
    return table._reshape((batch, classes, time)).swapaxes(1, 2)


def _part_of_mean(x: Tensor, target_lengths: Tensor) -> Tensor:
    return x / target_lengths.clip(min=1).astype(x.dtype) / as_float(target_lengths.shape[0])


def _ctc(log_probs: Tensor, *given: Tensor, settings: Settings) -> tuple[Tensor, ...]:
    """With the checks and the reduction, so that a small loss is one call."""
    labels, *lengths = _checked(settings.blank, log_probs, *given)
    totals, *shares = dispatch.apply_all(CTC_PATHS, log_probs.swapaxes(0, 1), labels, *lengths)
    losses = where(totals == -math.inf, 0.0 if settings.zero_infinity else math.inf, 0.0 - totals)
    if settings.reduction == "mean":
        losses = _part_of_mean(losses, lengths[1])
    loss = losses if settings.reduction == "none" else losses.sum()
    return loss, totals, *shares, labels, *lengths


def _ctc_backward(
    grad: Tensor, totals: Tensor, *saved: Tensor, classes: int, reduction: str
) -> Tensor:
    grad = _part_of_mean(grad, saved[-1]) if reduction == "mean" else grad
    scale = where(totals == -math.inf, 0.0, -grad)
    return dispatch.apply(CTC_OCCUPANCY, scale, *saved, classes=classes).swapaxes(0, 1)


CTC, CTC_BACKWARD = composite(_ctc), composite(_ctc_backward)
CTC_PATHS, CTC_OCCUPANCY = composite(_ctc_paths), composite(_ctc_occupancy)
CTC_STEP, CTC_STEP_BACK = composite(_ctc_step), composite(_ctc_step_back)
