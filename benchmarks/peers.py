"""Running an explainer beside a peer at each of its settings."""

import itertools
from functools import partial

import torch

from benchmarks.harness import error, measured, timed


def compared(job, name, rows, ours, peers, target):
    """`peers` are the peer's settings; the quickest counts."""
    best = min(peers, key=lambda peer: timed(peer, patience=0.1)[1]) if len(peers) > 1 else peers[0]
    (found, seconds, memory), (expected, peer_seconds, peer_memory) = (
        measured(each, patience=0) for each in (ours, best)
    )
    # Taking turns puts any drift in the machine's speed on both sides.
    for _ in range(3 if peer_seconds < 2 else 1):
        seconds, peer_seconds = (
            min(old, timed(each, patience=0.1)[1]) for old, each in ((seconds, ours), (peer_seconds, best))
        )
    return {
        "job": job,
        "model": name,
        "rows": rows,
        "ms": 1e3 * seconds,
        "peer ms": round(1e3 * peer_seconds, 2),
        "ratio": peer_seconds / seconds,
        "target": target,
        "difference": error(found, expected),
        "MB": round(memory),
        "peer MB": round(peer_memory),
    }


def settings(attribute, x, target, rows=(None, 80, 20), **choices):
    """The peer on the whole batch and in parts, under each choice of its options."""
    options = [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
    sizes = {min(size or len(x), len(x)) for size in rows}

    def run(size, chosen):
        return torch.cat(
            [attribute(part, target=t, **chosen) for part, t in zip(x.split(size), target.split(size), strict=True)]
        )

    return [partial(run, size, chosen) for size in sizes for chosen in options]
