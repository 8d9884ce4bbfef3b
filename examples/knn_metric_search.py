"""Let cross-validation choose the metric of a nearest-neighbour classifier of digits.

Run ``python examples/knn_metric_search.py [figure.png]``. The data ships with scikit-learn.
"""

import sys

from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline

import skdist

METRICS = ["euclidean", "cityblock", "chebyshev", "cosine"]
NEIGHBOUR_COUNTS = [1, 3, 7, 15]


def main(path: str = "knn_metric_search.png") -> float:
    """Draw the scores of the search, and return the winner's accuracy on held-out digits."""
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0, stratify=y)

    # The graph must hold as many neighbours as the most demanding classifier asks for.
    graph = skdist.PairwiseDistanceTransformer(mode="knn", n_neighbors=max(NEIGHBOUR_COUNTS))
    pipeline = Pipeline([("graph", graph), ("vote", KNeighborsClassifier(metric="precomputed"))])
    grid = {"graph__metric": METRICS, "vote__n_neighbors": NEIGHBOUR_COUNTS}
    search = GridSearchCV(pipeline, grid, cv=3).fit(X_train, y_train)
    accuracy = search.score(X_test, y_test)
    print(f"Best: {search.best_params_}, with accuracy {accuracy:.3f} on held-out digits")

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    scores = search.cv_results_["mean_test_score"].reshape(len(METRICS), -1)
    for metric, row in zip(METRICS, scores):
        axes.plot(NEIGHBOUR_COUNTS, row, marker="o", label=metric)
    axes.set(xlabel="neighbours", ylabel="cross-validated accuracy", xticks=NEIGHBOUR_COUNTS)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
    print(f"Saved {path}")
    return accuracy


if __name__ == "__main__":
    main(*sys.argv[1:2])
