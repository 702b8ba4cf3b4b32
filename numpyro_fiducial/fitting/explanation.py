"""A printable record of what kind of fiducial a model has, and of what is exact in it."""

import html
import textwrap
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from numpyro_fiducial.equation.core import EXACT, MISSING
from numpyro_fiducial.equation.status import Status
from numpyro_fiducial.samplers import simple
from numpyro_fiducial.structure.orbits import KEY
from numpyro_fiducial.structure.record import Structure

_KINDS = {
    "simple": "Each draw of the noise is solved for the unknowns.",
    "conditional": "The noise is drawn given a maximal invariant, and solved for the unknowns.",
    "generalized": "No maximal invariant exists, so the density is the likelihood times "
    "Hannig's Jacobian.",
    "selected": "The equation has many solutions, of which the one of least norm is taken.",
    "set-valued": "The data are discrete, so each draw of the noise gives a set of solutions.",
}
_CONDITIONED = "The density is that of the larger model, divided by the slope of the condition."
_FLAGS = ("conventional", "solvable", "simple", "pivotal")


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """What `FiducialModel.explain` found. The four flags are Definition 1 of [1]_.

    Attributes
    ----------
    kind
        "simple", "conditional", "generalized", "selected" or "set-valued".
    method
        Where the draws come from, in a sentence.
    guarantees
        For each variable "exact", "conservative", "approximate" or "unidentified"; for a vector
        or matrix, an array of these.
    reasons
        Why each variable has its guarantee.
    conventional
        The noise has a law free of the unknowns. An observed `numpyro.sample` site counts as
        uniform noise put through its quantile function.
    solvable
        The equation can be solved for the unknowns, without conditioning the noise.
    simple
        It is solvable, with one solution.
    pivotal
        It is conventional, and the unknowns and the data determine the noise.
    group
        A group acts on the model, at least locally.
    notes
        Anything else that bears on the answer.

    References
    ----------
    .. [1] Taraldsen and Lindqvist (2021), "Fiducial inference and decision theory".
    """

    kind: str
    method: str
    guarantees: dict[str, Any]
    reasons: dict[str, str]
    conventional: bool
    solvable: bool
    simple: bool
    pivotal: bool
    group: bool
    num_unknowns: int
    num_observed: int
    num_censored: int
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = self._rows()
        names, verdicts = (max((len(row[i]) for row in rows), default=0) for i in (0, 1))
        lines = [textwrap.fill(line, 96) for line in self._header()] + [""]
        for name, verdict, reason in rows:
            start = f"{name:<{names}}  {verdict:<{verdicts}}  "
            width = max(96, len(start) + 40)
            wrapped = textwrap.wrap(reason, width - len(start))
            lines.append((start + ("\n" + " " * len(start)).join(wrapped)).rstrip())
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            parts = (f'<{tag} style="text-align:left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(parts)}</tr>"

        header = "<br>".join(map(html.escape, self._header()))
        titles = row(("variable", "guarantee", "reason"), "th")
        body = "".join(row(cells, "td") for cells in self._rows())
        return f"<div><p>{header}</p><table>{titles}{body}</table></div>"

    def _header(self) -> list[str]:
        censored = f", {self.num_censored} censored" * bool(self.num_censored)
        unknowns = f"{self.num_unknowns} unknown{'s' * (self.num_unknowns != 1)}"
        flags = ", ".join(f"{flag}: {'yes' if getattr(self, flag) else 'no'}" for flag in _FLAGS)
        return [
            f"Kind {self.kind}: {unknowns}, {self.num_observed} observed{censored}.",
            self.method,
            flags,
            *self.notes,
        ]

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = []
        for name, verdict in self.guarantees.items():
            counts = Counter(np.ravel(verdict).tolist())
            mixed = ", ".join(f"{count} {word}" for word, count in counts.items())
            text = mixed if len(counts) > 1 else "".join(counts)
            rows.append((name, text, "" if text == "exact" else self.reasons.get(name, "")))
        return rows


def explain(
    structure: Structure, guarantees: Mapping[str, Any], reasons: Mapping[str, str]
) -> Explanation:
    """Describe a structure whose variables have these guarantees."""
    equation, status = structure.equation, structure.data.status
    program, notes = equation.program, []
    status = np.full(equation.num_rows, EXACT) if status is None else status
    num_censored = int(((status != EXACT) & (status != MISSING)).sum())

    unknowns = set(equation.unknown_names)
    conventional = not any(
        unknowns & (program.reads("law", name) | program.reads("noise", name))
        for name in equation.noise_names
        if name not in equation.site_names
    )
    if not conventional:
        notes.append("Noise whose law depends on the unknowns is read through its CDF.")
    solvable = structure.route in ("solve", "sets")
    unique = structure.kind == "simple"
    if structure.route == "solve":
        solvable, one_root, remarks = _try_solving(structure)
        unique &= one_root
        notes += remarks
        if not (solvable and one_root):
            guarantees = {n: np.full(np.shape(v), "unchecked") for n, v in guarantees.items()}
            reasons = dict.fromkeys(guarantees, "the model has no fiducial at these data")
    one_to_one = equation.num_noise == equation.num_rows and structure.route != "sets"
    return Explanation(
        kind=structure.kind,
        method=_KINDS[structure.kind] if structure.jacobian.factor is None else _CONDITIONED,
        guarantees={n: np.array(v) if np.ndim(v) else str(v) for n, v in guarantees.items()},
        reasons=dict(reasons),
        conventional=conventional,
        solvable=solvable,
        simple=solvable and unique,
        pivotal=conventional and one_to_one and not num_censored,
        group=bool(structure.group),
        num_unknowns=equation.num_columns,
        num_observed=int((status == EXACT).sum()),
        num_censored=num_censored,
        notes=tuple(notes),
    )


def _try_solving(structure: Structure) -> tuple[bool, bool, list[str]]:
    """Whether the equation has solutions, whether they are unique, and remarks on them."""
    draws = simple.draw(structure, structure.data, KEY, simple.NUM_CHECKED)
    if draws.status == Status.NOT_UNIQUE:
        remark = "The solution is not unique, so `.sample` refuses. Constrain the unknowns."
        return True, False, [remark]
    if draws.status != Status.OK:
        return False, True, ["The equation cannot be solved at these data, so `.sample` refuses."]
    shares = {
        "has no solution, and is redrawn": float(draws.unsolved_share),
        "overshoots the constraint, and goes on the boundary": np.mean(draws.stats["on_boundary"]),
    }
    return True, True, [f"About {s:.0%} of the noise {what}." for what, s in shares.items() if s]
