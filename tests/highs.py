"""HiGHS's optimum over {Wδ = 0, lo ≤ δ ≤ hi}: the reference for every programme."""

import highspy
import numpy as np
from scipy.optimize import linprog
from scipy.sparse import csc_array


def most(gain, weight, lo, hi):
    """max gain·δ."""
    gain, weight = np.asarray(gain, float), np.asarray(weight, float)
    return -linprog(-gain, A_eq=weight, b_eq=np.zeros(len(weight)), bounds=np.column_stack([lo, hi])).fun


def least_magnitude(clean, slope, chosen, weight, lo, hi):
    """min Σ|clean + slope·δ| over the chosen features."""
    clean, slope, weight = (np.asarray(each, float) for each in (clean, slope, weight))
    size, count = len(clean), len(chosen)
    rows = np.diag(slope)[chosen]
    return linprog(
        np.r_[np.zeros(size), np.ones(count)],
        A_ub=np.block([[rows, -np.eye(count)], [-rows, -np.eye(count)]]),
        b_ub=np.r_[-clean[chosen], clean[chosen]],
        A_eq=np.c_[weight, np.zeros((len(weight), count))],
        b_eq=np.zeros(len(weight)),
        bounds=[*np.column_stack([lo, hi]), *[(0, None)] * count],
    ).fun


def least_distance(gap, slope, weight, lo, hi):
    """min ‖gap + slope·δ‖."""
    gap, slope, weight = (np.asarray(each, float) for each in (gap, slope, weight))
    (rank, size), scale = weight.shape, np.mean(slope**2)
    model = highspy.HighsModel()
    programme, hessian = model.lp_, model.hessian_
    programme.num_col_, programme.num_row_, programme.col_cost_ = size, rank, gap * slope / scale
    programme.col_lower_, programme.col_upper_ = np.asarray(lo, float), np.asarray(hi, float)
    programme.row_lower_ = programme.row_upper_ = np.zeros(rank)
    matrix, columns = programme.a_matrix_, csc_array(weight)
    matrix.start_, matrix.index_, matrix.value_ = columns.indptr, columns.indices, columns.data
    hessian.dim_, hessian.start_, hessian.index_, hessian.value_ = (
        size,
        np.arange(size + 1),
        np.arange(size),
        slope**2 / scale,
    )
    solver = highspy.Highs()
    solver.silent()
    solver.setOptionValue("time_limit", 20.0)
    solver.passModel(model)
    solver.run()
    assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return np.linalg.norm(gap + slope * np.array(solver.getSolution().col_value))
