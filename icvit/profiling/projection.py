"""Features in few dimensions: principal components, and a map by t-SNE."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.neighbors import NearestNeighbors

from icvit.profiling.neighbours import unit_length

FIT_ROWS = 10_000  # for the components
MAP_COMPONENTS = 50
LANDMARKS = 4000  # the rows that t-SNE lays out. All others are placed among their nearest landmarks
GUIDES = 6


def principal_components(values: np.ndarray, count: int) -> np.ndarray:
    """(n, at least 2). The origin stays where it is, so that angles between rows keep their meaning."""
    fitted = values[:: len(values) // FIT_ROWS + 1]
    axes = PCA(min(count, *fitted.shape), random_state=0).fit(fitted).components_
    return np.pad(values @ axes.T, [(0, 0), (0, max(2 - len(axes), 0))])


def tsne_map(components: np.ndarray) -> np.ndarray:
    """(n, 2), by cosine distance."""
    rng, points = np.random.default_rng(0), unit_length(components[:, :MAP_COMPONENTS])
    landmarks, others = np.split(rng.permutation(len(points)), [LANDMARKS])
    places = np.empty((len(points), 2), np.float32)
    layout = TSNE(perplexity=min(30, (len(landmarks) - 1) / 3), max_iter=500, random_state=0)
    places[landmarks] = layout.fit_transform(points[landmarks])
    if len(others):
        guides = NearestNeighbors(n_neighbors=GUIDES).fit(points[landmarks]).kneighbors(points[others])[1]
        places[others] = _among(places[landmarks], guides, rng)
    return places


def _among(landmarks: np.ndarray, guides: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Near the first of each row's `guides`, and drawn towards the others unless they lie in another cluster."""
    spacing = NearestNeighbors(n_neighbors=GUIDES).fit(landmarks).kneighbors()[0][guides[:, 0], -1:]
    spacing = np.maximum(spacing, 1e-6)
    near = landmarks[guides]  # (n, GUIDES, 2)
    weights = np.exp(-np.linalg.norm(near - near[:, :1], axis=2) / (3 * spacing)) / np.arange(1, GUIDES + 1)
    centres = np.einsum("ng,ngd->nd", weights, near) / weights.sum(axis=1, keepdims=True)
    return centres + rng.normal(size=centres.shape) * spacing / 3  # or rows with equal guides would hide each other
