"""Rounding to four bits with error feedback: each column makes up for the errors of those rounded before it.

A row's error e costs e C e', where C is the second moment of the states. With C = R'R and R upper triangular, that is
a sum of squares whose j-th term holds only the errors of columns j and after. So columns are rounded from last to
first, each to the code that makes its own term least.
"""

import numpy as np
from numpy.typing import NDArray

from edge_rag.runtime.head.factors import CENTRE, GREATEST_STEP, GROUP, LEAST_STEP

Floats = NDArray[np.float32]

# The codes span this much of a group's largest value: finer steps gain more than clipping loses.
_REACH = 0.91
# Added to C's diagonal, as a share of its mean, so that directions which the states happen to miss still count.
_LEAST_DAMPING, _DAMPING_FOR_SQUARE_SAMPLE, _MOST_DAMPING = 0.3, 2.0, 3.0


class Feedback:
    def __init__(self, states: Floats) -> None:
        """`states` has a row for each token, and whole groups of columns."""
        count, width = states.shape
        share = min(max(_DAMPING_FOR_SQUARE_SAMPLE * width / count, _LEAST_DAMPING), _MOST_DAMPING)
        damping = share * float(np.vdot(states, states)) / width or 1.0
        self._groups = [slice(start, start + GROUP) for start in range(0, width, GROUP)]

        # Cholesky's method a group at a time: NumPy's own would hold three copies of C in double precision.
        self._weights = root = np.zeros((width, width), np.float32)
        for group in self._groups:
            above = root[: group.start, group.start :]
            rows = states[:, group].T @ states[:, group.start :] - above[:, :GROUP].T @ above
            rows[:, :GROUP] += damping * np.eye(GROUP, dtype=np.float32)
            root[group, group.start :] = np.linalg.inv(np.linalg.cholesky(rows[:, :GROUP])) @ rows
        for group in self._groups:
            root[group, group.stop :] = np.linalg.inv(root[group, group]) @ root[group, group.stop :]
            root[group, group] /= root[group, group].diagonal().copy()[:, None]

    def round(self, values: Floats) -> tuple[Floats, NDArray[np.uint8], NDArray[np.uint8]]:
        """Gives the rows' scales, the groups' steps and the codes. `values` is [column][row], and becomes the error."""
        largest = np.maximum(values.max(axis=0), -values.min(axis=0))
        row_scales = np.maximum(largest * (_REACH / CENTRE / GREATEST_STEP), 1e-30)
        steps = np.empty((len(self._groups), values.shape[1]), np.uint8)
        codes = np.empty(values.shape, np.uint8)
        levels = np.empty((GROUP, values.shape[1]), np.float32)
        for index, group in reversed(list(enumerate(self._groups))):
            wanted = values[group] + self._weights[group, group.stop :] @ values[group.stop :]
            ideal = np.abs(wanted).max(axis=0) * (_REACH / CENTRE) / row_scales
            steps[index] = np.clip(np.rint(ideal), LEAST_STEP, GREATEST_STEP)
            step = steps[index] * row_scales
            wanted /= step
            within = self._weights[group, group]
            for column in reversed(range(GROUP)):
                # The diagonal is 1, and the rows after this one have become errors.
                level = np.dot(within[column, column:], wanted[column:], out=levels[column])
                np.floor(level, out=level)
                level += 0.5
                np.minimum(np.maximum(level, -CENTRE, out=level), CENTRE, out=level)
                wanted[column] -= level
            codes[group] = levels + CENTRE
            values[group] -= levels * step
        return row_scales, steps, codes
