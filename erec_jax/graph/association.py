"""How much more often than by chance one event leads to another, and vectors from that."""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
from jaxtyping import Float


def positive_information(weights: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
    """Each edge's pointwise mutual information, if that is above 0.

    The median edge is added to both the seen and the expected weight, so rare events say little.
    """
    edges = weights.astype(np.float64).tocoo()
    if not edges.nnz:
        return edges.tocsr()
    expected = edges.sum(1)[edges.row] * edges.sum(0)[edges.col] / edges.sum()
    usual = np.median(edges.data)
    edges.data = np.log((edges.data + usual) / (expected + usual)).clip(0)
    edges.eliminate_zeros()
    return edges.tocsr()


def cause_and_effect_vectors(
    weights: scipy.sparse.csr_array, width: int, rng: np.random.Generator
) -> list[Float[np.ndarray, "nodes half"]]:
    """A truncated SVD: the product of a cause's row and an effect's is near their information."""
    information, rank = positive_information(weights), width // 2
    if len(information.indptr) <= 4 * rank:
        left, values, right = np.linalg.svd(information.toarray())
    elif information.nnz:
        left, values, right = scipy.sparse.linalg.svds(information, rank, rng=rng)
    else:
        return [np.zeros((weights.shape[0], width), np.float32)]

    def scaled(side: Float[np.ndarray, "nodes rank"], size: int) -> np.ndarray:
        rows = (side * np.sqrt(values))[:, :rank]
        # Rounding errors must not be scaled up to unit length.
        rows *= np.linalg.norm(rows, axis=1, keepdims=True) > 1e-6
        return np.pad(rows, [(0, 0), (0, size - rows.shape[1])]).astype(np.float32)

    return [scaled(left, rank), scaled(right.T, width - rank)]
