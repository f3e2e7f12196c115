"""Logistic regression on a few columns, by Newton's method."""

import numpy as np

STEPS = 12


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits / 2)) / 2  # in a form that cannot overflow


def fit_logistic(design: np.ndarray, truth: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Weights [columns] for `design` [rows, columns]. `penalty` [columns] is the precision of each one's prior."""
    weights = np.zeros(design.shape[1])
    for _ in range(STEPS):
        probabilities = sigmoid(design @ weights)
        curvature = (design.T * probabilities * (1 - probabilities)) @ design + np.diag(penalty)
        weights -= np.linalg.solve(curvature, design.T @ (probabilities - truth) + penalty * weights)
    return weights
