"""Trains a scikit-learn pipeline on a worker. The estimators are unchanged: only their input is remote."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"  # SciPy reads this when it is first imported.

import sklearn
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import teletensor as tt

sklearn.set_config(array_api_dispatch=True)

with tt.EagerSession() as session:
    images, labels = map(session.put, load_digits(return_X_y=True))
    train_images, test_images, train_labels, test_labels = train_test_split(images, labels, random_state=0)

    model = make_pipeline(MinMaxScaler(), PCA(30, svd_solver="full"), LogisticRegression())
    model.fit(train_images, train_labels)

    print(f"Principal components: {model['pca'].components_!r}")
    print(f"Test accuracy: {model.score(test_images, test_labels):.1%}")
    print(f"Downloaded {session.stats().bytes_received:,} bytes. The images take {images.nbytes:,}.")
