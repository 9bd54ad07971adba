"""The demos: train a small model on data that ships with scikit-learn, and audit it."""

import warnings
from typing import Any, Literal

from nullsight.core.goals.topk import TopK
from nullsight.core.models.opening import adapt


def demo(name: Literal["breast-cancer", "digits", "trees"]) -> tuple[str, dict[str, Any]]:
    """A sentence about the demo, and the arguments of its audit. A network is the paper's: two layers of 16 ReLUs."""
    if name == "trees":
        return _trees()
    from sklearn import datasets, exceptions, model_selection, neural_network, pipeline, preprocessing

    data = datasets.load_breast_cancer(as_frame=True) if name == "breast-cancer" else datasets.load_digits()
    features = data.data if name == "breast-cancer" else data.data / 16
    train, test, train_y, test_y = model_selection.train_test_split(
        features, data.target, test_size=100, random_state=0
    )
    network = neural_network.MLPClassifier((16, 16), learning_rate_init=0.01, max_iter=40, random_state=0)
    fitted = pipeline.make_pipeline(preprocessing.StandardScaler(), network) if name == "breast-cancer" else network
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        fitted.fit(train, train_y)
    model = adapt(fitted, class_names=[str(label) for label in data.target_names])
    about = (
        f"Trained a small neural network on {name} ({fitted.score(test, test_y):.0%} accurate on 100 held-out rows)."
    )
    if name == "breast-cancer":
        # Each row that no search forges gets a proof, which takes a fifth of a second.
        return about, {"model": model, "inputs": test[:40], "reference": train}
    return about, {
        "model": model,
        "inputs": test.reshape(-1, 1, 8, 8),
        "reference": train.reshape(-1, 1, 8, 8),
        "epsilon": 0.25,
        # Eight by eight pixels leave too little room in a quadrant for the usual goal for images.
        "goal": TopK(10),
    }


def _trees() -> tuple[str, dict[str, Any]]:
    """Boosted trees that say whether a patient's diabetes will advance faster than most."""
    from sklearn import datasets, ensemble, model_selection

    data = datasets.load_diabetes(as_frame=True, scaled=False)
    names = {"bp": "blood pressure", "s1": "cholesterol", "s2": "LDL", "s3": "HDL", "s4": "cholesterol / HDL"}
    features = data.data.rename(columns=names | {"bmi": "BMI", "s5": "log triglycerides", "s6": "blood sugar"})
    train, test, train_y, test_y = model_selection.train_test_split(
        features, data.target > data.target.median(), test_size=100, random_state=0
    )
    fitted = ensemble.GradientBoostingClassifier(random_state=0).fit(train, train_y)
    about = f"Trained 100 boosted trees on diabetes ({fitted.score(test, test_y):.0%} accurate on 100 held-out rows)."
    return about, {"model": adapt(fitted, class_names=["slower", "faster"]), "inputs": test, "reference": train}
