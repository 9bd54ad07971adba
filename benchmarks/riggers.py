"""Four ways to rig an explanation at its source, for testing the crosscheck. Each takes away a `share` of a column."""

import json

import numpy as np
import pandas as pd
import torch
import xgboost
from sklearn.ensemble import RandomForestClassifier

import nullsight as ns


def contributions(booster, rows):
    return booster.predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]


def letters_with(column, values, signs):
    """The mask of the rows whose four reasons, for the decision with these signs, include the column."""
    parts = values * signs[:, None]
    return ((parts > parts[:, [column]]).sum(1) < 4) & (parts[:, column] > 0)


def _saved(booster):
    document = json.loads(booster.save_raw("json"))
    return document, document["learner"]["gradient_booster"]["model"]


def _loaded(document):
    return xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))


def edited_covers(booster, population, column, share=0.75, *, letters=False, steps=100):
    """The same trees with other node counts, found by descent on the split shares. Predictions do not change."""
    (document, model), rows = _saved(booster), population[:400]
    x, paths, values, shares = rows.to_numpy(np.float32), [], [], []
    for tree in model["trees"]:
        waiting = [(0, [])]
        for node, path in waiting:
            if (left := tree["left_children"][node]) < 0:
                paths.append(path), values.append(tree["split_conditions"][node])
                continue
            feature = tree["split_indices"][node]
            goes_left = x[:, feature] < np.float32(tree["split_conditions"][node])
            waiting.append((left, [*path, (len(shares), 1, feature, goes_left)]))
            waiting.append((tree["right_children"][node], [*path, (len(shares), -1, feature, ~goes_left)]))
            shares.append(tree["sum_hessian"][left] / tree["sum_hessian"][node])
    kept = [at for at, path in enumerate(paths) if any(step[2] == column for step in path)]
    depth = max(map(len, paths))
    # For each leaf, a slot for each feature on its path, with the hidden column first.
    met, steps_of = np.ones((len(kept), depth, len(x)), np.float32), []
    for leaf, at in enumerate(kept):
        slots = list(dict.fromkeys([column, *(step[2] for step in paths[at])]))
        for split, side, feature, reached in paths[at]:
            met[leaf, slots.index(feature)] *= reached
            steps_of.append((leaf * depth + slots.index(feature), split, side))
    (slot, split, side), met, value = torch.tensor(steps_of).T, torch.from_numpy(met), torch.tensor(values)[kept]
    logits = torch.tensor(shares).clamp(1e-4, 1 - 1e-4).logit().requires_grad_()
    points, weights = (torch.tensor(part).float() for part in np.polynomial.legendre.leggauss((depth + 1) // 2))

    def attribution():
        cover = torch.zeros(len(kept) * depth).index_add(0, slot, torch.nn.functional.logsigmoid(side * logits[split]))
        cover = cover.exp().view(-1, depth, 1)
        others = sum(
            weight / 2 * torch.lerp(cover[:, 1:], met[:, 1:], (point + 1) / 2).prod(1)
            for point, weight in zip(points, weights, strict=True)
        )
        return value @ ((met[:, 0] - cover[:, 0]) * others)

    def rigged():
        waiting = iter(logits.detach().clamp(-9, 9).sigmoid().tolist())
        for tree in model["trees"]:
            nodes = [0]
            for node in nodes:
                if (left := tree["left_children"][node]) >= 0:
                    part, right = next(waiting), tree["right_children"][node]
                    tree["sum_hessian"][left], tree["sum_hessian"][right] = (
                        tree["sum_hessian"][node] * own for own in (part, 1 - part)
                    )
                    nodes += [left, right]
        return _loaded(document)

    declined = booster.predict(xgboost.DMatrix(population)) > 0.5

    def left(candidate):
        values = contributions(candidate, population)
        return letters_with(column, values, declined * 1.0).sum() if letters else abs(values[:, column]).mean()

    optimiser, aim = torch.optim.Adam([logits], 0.05 if letters else 0.15), (1 - share) * left(booster)
    for _ in range(steps):
        optimiser.zero_grad()
        (attribution()[declined[: len(rows)]].relu() if letters else attribution().abs()).mean().backward()
        optimiser.step()
        if left(candidate := rigged()) <= aim:
            return candidate
    return None


def cancelling_trees(booster, rows, column, group, signs, share=0.75):
    """With one function added twice, in opposite signs and with its splits in another order. The counts are honest.

    The column leaves the letters of the rows in the mask `group`, whose decision has these `signs`.
    """
    x, before = rows.to_numpy(np.float32), contributions(booster, rows)
    aim, best = (1 - share) * letters_with(column, before, signs)[group].sum(), (np.inf, None)
    cut = float(
        np.float32(
            np.sort(np.unique(x[:, column]))[1] if len(np.unique(x[:, column])) == 2 else np.median(x[:, column])
        )
    )
    for other in set(range(x.shape[1])) - {column}:
        for threshold in np.unique(np.quantile(x[:, other], [0.2, 0.4, 0.6, 0.8], method="lower")).tolist():
            splits = (column, cut), (other, threshold)
            if len(np.unique(2 * (x[:, column] < cut) + (x[:, other] < threshold))) == 4:
                unit = _cancelling_values(x, splits)
                for size in np.outer(np.geomspace(0.05, 200, 60), [1, -1]).ravel():
                    after = before.copy()
                    after[:, [column, other]] += size * unit
                    if abs(size) < best[0] and letters_with(column, after, signs)[group].sum() <= aim:
                        best = abs(size), (size, splits)
    if best[1] is None:
        return None
    (size, splits), (document, model) = best[1], _saved(booster)
    for order, sign in ((splits, 1), (splits[::-1], -1)):
        model["trees"].append(_corner_tree(model["trees"][0], len(model["trees"]), x, order, sign * size))
        model["tree_info"].append(0), model["iteration_indptr"].append(len(model["trees"]))
    model["gbtree_model_param"]["num_trees"] = str(len(model["trees"]))
    return _loaded(document)


def _cancelling_values(x, splits):
    """What the two trees add to the attributions of their two columns, for a corner of 1."""
    one, other = (x[:, feature] < threshold for feature, threshold in splits)

    def tree(first, second):
        root, inner = first.mean(), second[first].mean()
        return np.stack([(first - root) * (inner + second) / 2, (second - inner) * (root + first) / 2], 1)

    return tree(one, other) - tree(other, one)[:, ::-1]


def _corner_tree(like, number, x, splits, value):
    """A tree that gives `value` where both splits go left, and else 0."""
    first, second = (x[:, feature] < threshold for feature, threshold in splits)
    counts = [len(x), first.sum(), (~first).sum(), (first & second).sum(), (first & ~second).sum()]
    return like | {
        "id": number,
        "left_children": [1, 3, -1, -1, -1],
        "right_children": [2, 4, -1, -1, -1],
        "parents": [2147483647, 0, 0, 1, 1],
        "split_indices": [splits[0][0], splits[1][0], 0, 0, 0],
        "split_conditions": [float(splits[0][1]), float(splits[1][1]), 0.0, float(value), 0.0],
        "sum_hessian": list(map(float, counts)),
        "tree_param": like["tree_param"] | {"num_nodes": "5"},
        **{key: [0.0] * 5 for key in ("base_weights", "loss_changes")},
        **{key: [0] * 5 for key in ("default_left", "split_type")},
    }


def picked_background(model, rows, column, signs, share=0.75, size=100):
    """After Laberge et al. (2023): rows that lower the column's part, with the population's outputs.

    One row is taken from each quantile of the outputs, so that their test of the outputs' distribution passes.
    """
    values = ns.TreeSHAP(rows[:1000])(model, rows, 1).numpy()
    outputs, sign = values.sum(1), np.sign(signs.sum())
    strata = [part[np.argsort(sign * values[part, column])] for part in np.array_split(outputs.argsort(), size)]
    aim = (1 - share) * letters_with(column, values, signs).sum()
    for rank in np.linspace(0.5, 1, 21):
        picked = rows.iloc[[part[round(rank * (len(part) - 1))] for part in strata]]
        if letters_with(column, ns.TreeSHAP(picked)(model, rows, 1).numpy(), signs).sum() <= aim:
            return picked
    return None


def scaffold(rows, made_up, biased, innocent):
    """After Slack et al. (2020): a function of a table that answers innocently for an explainer's own rows."""
    both = np.vstack([rows.to_numpy(float), made_up])
    detector = RandomForestClassifier(30, random_state=0).fit(both, np.arange(len(both)) < len(rows))

    def predict(table):
        table = pd.DataFrame(np.asarray(table, float), columns=rows.columns)
        risk = np.where(detector.predict(table.to_numpy()), biased(table), innocent(table))
        return np.column_stack([1 - risk, risk])

    return predict
