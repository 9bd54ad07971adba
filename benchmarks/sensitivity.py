"""Quantus's MaxSensitivity. `python -m benchmarks.sensitivity FACTORY WEIGHTS CSV` is its user's whole script."""

import sys
import time
import warnings

import captum.attr as captum
import pandas as pd
import quantus
import safetensors.torch
import torch

from benchmarks import factory


def max_sensitivity(model, x, radius, **options):
    """Quantus's metric at its 200 draws, of Captum's IG."""

    def explain(model, inputs, targets, **_):
        at = torch.as_tensor(inputs).float().to(x.device)
        return (
            captum.IntegratedGradients(model)
            .attribute(at, target=torch.as_tensor(targets).to(x.device), internal_batch_size=max(4000, len(at)))
            .detach()
            .cpu()
            .numpy()
        )

    metric = quantus.MaxSensitivity(lower_bound=radius, disable_warnings=True, display_progressbar=False)
    labels = model(x).argmax(1).cpu().numpy()
    return torch.tensor(
        metric(
            model=model, x_batch=x.cpu().numpy(), y_batch=labels, explain_func=explain, device=str(x.device), **options
        )
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, weights, path = sys.argv[1:]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = getattr(factory, name)().eval()
    safetensors.torch.load_model(model, weights)
    x = torch.tensor(pd.read_csv(path).to_numpy(), dtype=torch.float32, device=device)
    start = time.perf_counter()
    max_sensitivity(model.to(device), x, 0.05, batch_size=250)
    print(time.perf_counter() - start)
