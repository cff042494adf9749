"""scikit-learn's own code, given tensors, has the results that it has for NumPy arrays."""

from functools import partial

import numpy as np
import pytest
import sklearn
from sklearn import metrics, preprocessing
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import (
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    RidgeClassifierCV,
    RidgeCV,
)
from sklearn.metrics import pairwise
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import (
    GridSearchCV,
    RandomizedSearchCV,
    cross_val_predict,
    cross_val_score,
    train_test_split,
)
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline, make_union

from tests.support.libraries import cases, downloaded_by

RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(3, size=2000)
FEATURES = RANDOM.normal(size=(2000, 6)) * np.arange(1, 7) + RANDOM.normal(size=(3, 6))[LABELS] * 3
TARGETS = np.exp(FEATURES @ RANDOM.normal(size=6) / 50 + RANDOM.normal(size=2000) / 10) + 1
ARRAYS = FEATURES, LABELS, TARGETS


def transformer(estimator):
    def workload(x, labels, targets):
        return clone(estimator).fit(x, labels).transform(x)

    return workload


def classifier(estimator):
    def workload(x, labels, targets):
        fitted = clone(estimator).fit(x, labels)
        graded = fitted.predict_proba if hasattr(fitted, "predict_proba") else fitted.decision_function
        return fitted.predict(x), graded(x), fitted.score(x, labels)

    return workload


def regressor(estimator):
    def workload(x, labels, targets):
        fitted = clone(estimator).fit(x, targets)
        return fitted.predict(x), fitted.score(x, targets)

    return workload


def mixture(covariance_type):
    return classifier(
        GaussianMixture(3, covariance_type=covariance_type, init_params="random_from_data", random_state=0)
    )


def of_labels(metric, **options):
    return lambda x, labels, targets: metric(labels, (labels + (x[:, 0] > 2)) % 3, **options)


def of_scores(metric):
    return lambda x, labels, targets: metric(labels % 2, 1 / targets)


def of_targets(metric, **options):
    return lambda x, labels, targets: metric(targets, targets + x[:, 0] ** 2 / 20, **options)


def of_pairs(metric):
    return lambda x, labels, targets: metric(abs(x[:200]), abs(x[200:400]))


def each(module, names, make):
    return {name: make(getattr(module, name)) for name in names.split()}


CORE = {
    "PCA": transformer(PCA(3, svd_solver="full")),
    "Ridge": regressor(Ridge(solver="svd")),
    "LinearDiscriminantAnalysis": classifier(LinearDiscriminantAnalysis()),
    "GaussianMixture": mixture("full"),
    "StandardScaler": transformer(preprocessing.StandardScaler()),
}
WIDE = {
    "cross_val_score": lambda x, labels, targets: cross_val_score(Ridge(solver="svd"), x, targets),
    "MinMaxScaler": transformer(preprocessing.MinMaxScaler()),
    "LogisticRegression": classifier(LogisticRegression()),
    "PCA by covariance": transformer(PCA(0.9, svd_solver="covariance_eigh", whiten=True)),
    "PCA randomized": transformer(PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0)),
    **{f"GaussianMixture {kind}": mixture(kind) for kind in ("tied", "diag", "spherical")},
    "GaussianNB": classifier(GaussianNB()),
    "RidgeCV": regressor(RidgeCV()),
    "RidgeClassifier": classifier(RidgeClassifier(solver="svd")),
    "RidgeClassifierCV": classifier(RidgeClassifierCV()),
    "PoissonRegressor": regressor(PoissonRegressor()),
    "CalibratedClassifierCV": classifier(CalibratedClassifierCV(LinearDiscriminantAnalysis(), method="temperature")),
    "Nystroem": transformer(Nystroem(n_components=20, random_state=0)),
    **each(preprocessing, "Binarizer MaxAbsScaler Normalizer PolynomialFeatures", lambda kind: transformer(kind())),
    "KernelCenterer": lambda x, labels, targets: preprocessing.KernelCenterer().fit_transform(x[:200] @ x[:200].T),
    "LabelEncoder": lambda x, labels, targets: preprocessing.LabelEncoder().fit_transform(labels * 7),
    "LabelBinarizer": lambda x, labels, targets: preprocessing.LabelBinarizer().fit_transform(labels),
    "Pipeline": regressor(make_pipeline(preprocessing.StandardScaler(), PCA(4), Ridge(solver="svd"))),
    "FeatureUnion": transformer(make_union(PCA(2), preprocessing.MaxAbsScaler())),
    "GridSearchCV": regressor(GridSearchCV(Ridge(solver="svd"), {"alpha": [1, 1000]})),
    "RandomizedSearchCV": regressor(RandomizedSearchCV(Ridge(solver="svd"), {"alpha": [1, 1000]}, n_iter=2)),
    "cross_val_predict": lambda x, labels, targets: cross_val_predict(Ridge(solver="svd"), x, targets),
    "stratified cross_val_score": lambda x, labels, targets: cross_val_score(LinearDiscriminantAnalysis(), x, labels),
    "train_test_split": partial(train_test_split, random_state=0),
    **each(
        metrics,
        """accuracy_score balanced_accuracy_score cohen_kappa_score confusion_matrix hamming_loss
        multilabel_confusion_matrix precision_recall_fscore_support zero_one_loss""",
        of_labels,
    ),
    **each(metrics, "f1_score jaccard_score precision_score recall_score", partial(of_labels, average="weighted")),
    "fbeta_score": of_labels(metrics.fbeta_score, beta=2, average="macro"),
    **each(
        metrics,
        """average_precision_score brier_score_loss d2_brier_score d2_log_loss_score det_curve log_loss
        precision_recall_curve roc_curve""",
        of_scores,
    ),
    **each(
        metrics,
        """d2_absolute_error_score d2_pinball_score d2_tweedie_score explained_variance_score max_error
        mean_absolute_error mean_absolute_percentage_error mean_gamma_deviance mean_pinball_loss mean_poisson_deviance
        mean_squared_error mean_squared_log_error mean_tweedie_deviance median_absolute_error r2_score
        root_mean_squared_error root_mean_squared_log_error""",
        of_targets,
    ),
    **each(
        pairwise,
        """additive_chi2_kernel chi2_kernel cosine_distances cosine_similarity euclidean_distances laplacian_kernel
        linear_kernel manhattan_distances paired_cosine_distances paired_euclidean_distances paired_manhattan_distances
        pairwise_distances pairwise_distances_argmin pairwise_kernels polynomial_kernel rbf_kernel sigmoid_kernel""",
        of_pairs,
    ),
    "calinski_harabasz_score": lambda x, labels, targets: metrics.calinski_harabasz_score(x, labels),
    "davies_bouldin_score": lambda x, labels, targets: metrics.davies_bouldin_score(x, labels),
}
ALL = CORE | WIDE

# Where scikit-learn itself asks for NumPy arrays. Anything else reads only scalars.
SCALARS = 500
DOWNLOADS = {
    # L-BFGS runs on the client, and reads the gradient in each step.
    "LogisticRegression": 10_000,
    "PoissonRegressor": 2_000,
    # The folds of a classifier are stratified on the client.
    "CalibratedClassifierCV": LABELS.nbytes + 1_000,
    "stratified cross_val_score": LABELS.nbytes,
    # These build a sparse matrix of the labels.
    **dict.fromkeys(["balanced_accuracy_score", "cohen_kappa_score", "confusion_matrix"], 2 * LABELS.nbytes),
    **dict.fromkeys(
        ["LabelBinarizer", "RidgeClassifier", "RidgeClassifierCV", "d2_log_loss_score", "log_loss"], 3 * LABELS.nbytes
    ),
}


@pytest.mark.parametrize("name", cases(CORE, WIDE))
def test_it_has_numpys_results_and_leaves_the_data_on_its_worker(session, name):
    with sklearn.config_context(array_api_dispatch=True):
        downloaded = downloaded_by(session, ALL[name], ARRAYS)
    assert downloaded <= SCALARS + DOWNLOADS.get(name, 0) < FEATURES.nbytes
    assert not any(worker.peer_bytes_sent for worker in session.stats().workers)
