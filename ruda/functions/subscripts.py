"""The ellipsis and the repeated labels of `einsum`, rewritten as plain labels."""

import string

from ..tensor import Tensor, shapes


def simplified(
    problem: str, terms: list[str], output: str, operands: list[Tensor]
) -> tuple[list[str], str, list[Tensor]]:
    """The same product without an ellipsis, and with no label twice in an operand's term."""
    spans = [x.ndim - len(term) + 3 if "..." in term else 0 for term, x in zip(terms, operands)]
    starts = [max(term.find("..."), 0) for term in terms]
    covered = [x.shape[at : at + span] for x, at, span in zip(operands, starts, spans)]
    batch = shapes.broadcast(problem, *covered)
    if batch and "..." not in output:
        raise ValueError(f"{problem}; the output needs an ellipsis too")
    labels = [x for x in string.ascii_letters if x not in "".join([*terms, output])][: len(batch)]
    plain_terms, tensors = [], []
    for term, x, start, sizes in zip(terms, operands, starts, covered):
        # An axis that broadcasts is left out of its operand.
        own = list(enumerate(sizes, len(batch) - len(sizes)))
        term = term.replace("...", "".join(labels[at] for at, n in own if n == batch[at]), 1)
        x = x.squeeze([axis for axis, (at, n) in enumerate(own, start) if n != batch[at]])
        term, x = _diagonals(problem, term, x)
        plain_terms.append(term)
        tensors.append(x)
    return plain_terms, output.replace("...", "".join(labels), 1), tensors


def _diagonals(problem: str, term: str, x: Tensor) -> tuple[str, Tensor]:
    for label in sorted(set(term) - {"."}):
        while (first := term.find(label)) != (last := term.rfind(label)):
            size = x.shape[first]
            if x.shape[last] != size:
                raise ValueError(f"{problem}; {label!r} is both {size} and {x.shape[last]}")
            x = x.moveaxis(last, -1).moveaxis(first, -2).flatten(-2)[..., :: size + 1]
            term = term[:first] + term[first + 1 : last] + term[last + 1 :] + label
    return term, x
