"""The cost of a node: on its subgraph and on the whole graph, and as the graph grows."""

import torch
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import nullsight as ns
from benchmarks.harness import DEVICE, cpu_timed, on_cora, table
from nullsight.core.models.guard import seeded

NODES = 20
QUICK = {"sweep": False, "fixes": False, "progress": False}


class WholeGraphIG(ns.IntegratedGradients):
    local = False


def _audited(model, inputs, nodes, explainer, epsilon, goal=None):
    """The report, and the CPU seconds that it took."""
    options = {"explainers": [explainer], "threat": ns.Threat(epsilon), "target": (nodes, None), "goal": goal}
    return cpu_timed(lambda: ns.audit(model, inputs, **options, **QUICK))


def cora(layers=("GCNConv", "GATConv", "SAGEConv"), compared=3):
    for layer in layers:
        model, x, test = on_cora(layer)
        nodes = test[:: len(test) // NODES]
        _audited(model, x, nodes[:1], ns.IntegratedGradients(), 0.02)
        report, seconds = _audited(model, x, nodes, ns.IntegratedGradients(), 0.02)
        whole, slow = _audited(model, x, nodes[:compared], WholeGraphIG(), 0.02)
        forged, on_the_whole = (set(each.findings[-1].rows["forgeable"]) for each in (report, whole))
        yield {
            "layer": layer,
            "seconds a node": seconds / len(nodes),
            "forged": f"{len(forged)} of {len(nodes)}",
            "seconds a node on the whole graph": slow / compared,
            "other verdicts there": len((forged ^ on_the_whole) & set(nodes[:compared])),
        }


def growth(sizes=(1_000, 10_000, 100_000), count=20):
    """Random graphs with four neighbours a node. The difference of two audits leaves out the fixed costs."""
    for size in sizes:
        with seeded(0):
            model = GCN(64, 16, 2, 7).to(DEVICE)
            edges = torch.stack([torch.arange(size).repeat(2), torch.cat([torch.randperm(size) for _ in range(2)])])
            data = Data(x=torch.rand(size, 64), edge_index=torch.cat([edges, edges.flip(0)], 1)).to(DEVICE)
        if size == sizes[0]:
            _audited(model, data, [0], ns.IntegratedGradients(), 0.25, ns.Distance(0.5))
        (_, few), (report, many) = (
            _audited(model, data, list(range(nodes)), ns.IntegratedGradients(), 0.25, ns.Distance(0.5))
            for nodes in (2, 2 + count)
        )
        stored = report.findings[-1].witnesses
        yield {
            "nodes": size,
            "seconds for each further node": (many - few) / count,
            "seconds for two nodes": few,
            "forged": f"{report.findings[-1].counts['forgeable']} of {2 + count}",
            "kB a witness": sum(part[0].nbytes for part in vars(stored).values()) / 1000,
        }


def main():
    table("An audit of Cora's nodes, with IG at ε = 0.02", cora())
    table("A GCN on ever larger graphs", growth())
