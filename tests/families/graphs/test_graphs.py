"""PyTorch Geometric's graphs, and the subgraphs that stand in for them."""

import captum.attr as captum
import pytest
import torch
from torch import nn
from torch_geometric import nn as geometric
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import DataLoader
from zoo import Custom, inputs, made, relative

import nullsight as ns
from nullsight.core.instances import instances_of
from nullsight.core.models.opening import open_model
from nullsight.families.graphs.locality import Locality

QUICK = {"sweep": False, "fixes": False, "progress": False}
NODES, FEATURES = 600, 24


def lattice(nodes=NODES, seed=0, **attributes):
    """A ring with some chords, so that degrees differ. Every edge goes both ways."""
    ring = torch.arange(nodes)
    chords = torch.randint(nodes, (2, nodes // 3), generator=torch.Generator().manual_seed(seed))
    edges = torch.cat([torch.stack([ring, (ring + 1) % nodes]), chords], 1)
    edges = torch.cat([edges, edges.flip(0)], 1)
    sized = {name: inputs(edges.shape[1], *shape) + 0.1 for name, shape in attributes.items()}
    return Data(x=inputs(nodes, FEATURES, seed=seed), edge_index=edges, **sized)


class Two(nn.Module):
    def __init__(self, layer=geometric.GCNConv, between=lambda h: h, **options):
        super().__init__()
        self.first, self.between, self.second = layer(FEATURES, 6, **options), between, layer(6, 3, **options)

    def forward(self, x, edge_index, edge_weight=None, edge_attr=None):
        more = [each for each in (edge_weight, edge_attr) if each is not None]
        return self.second(self.between(self.first(x, edge_index, *more)).relu(), edge_index, *more)


class OfData(Two):
    def forward(self, data):
        return super().forward(data.x, data.edge_index).log_softmax(1)


class Merging(Two):
    def forward(self, x, edges):
        return super().forward(x, edges.unique(dim=1))


class Pooled(Two):
    def forward(self, x, edge_index, batch):
        return geometric.global_mean_pool(super().forward(x, edge_index), batch)


def called(model, data):
    """The model as a function of the node features, as its owner would write it."""
    if isinstance(model, OfData):
        return lambda x: model(Data(x=x, edge_index=data.edge_index))
    more = {key: data[key] for key in ("edge_weight", "edge_attr", "batch") if key in data}
    return lambda x: model(x, data.edge_index, **more)


def whole_ig(model, data, x, row, target):
    each = called(model, data)
    reference = captum.IntegratedGradients(lambda graphs: torch.stack([each(graph)[row] for graph in graphs]))
    return reference.attribute(x[None], target=target, n_steps=8)[0]


LOCAL = {
    "gcn": (Two, {}),
    "cached": (lambda: Two(cached=True), {}),
    "weighted": (Two, {"edge_weight": ()}),
    "attention": (lambda: Two(geometric.GATConv, edge_dim=2), {"edge_attr": (2,)}),
    "maximum": (lambda: Two(geometric.SAGEConv, aggr="max"), {}),
    "several hops a layer": (lambda: Two(geometric.ChebConv, K=3), {}),
    "against the edges": (lambda: Two(flow="target_to_source"), {}),
    "batch norm": (lambda: Two(between=nn.BatchNorm1d(6)), {}),
    "library's own": (lambda: geometric.GIN(FEATURES, 6, 3, 3), {}),
    "data": (OfData, {}),
    "merged edges": (Merging, {}),
}
GLOBAL = {
    "virtual node": (lambda: Two(between=lambda h: h + 1e-3 * h.mean(0)), {}),
    "graph norm": (lambda: Two(between=geometric.GraphNorm(6)), {}),
    "node embeddings": (lambda: Two(between=Custom(lambda m, h: h + m.table, table=inputs(NODES, 6))), {}),
}


@pytest.mark.parametrize("kind", [*LOCAL, *GLOBAL])
def test_a_node_gets_the_attributions_of_the_whole_graph(kind):
    build, attributes = (LOCAL | GLOBAL)[kind]
    model, data = made(build), lattice(**attributes)
    if kind == "against the edges":
        data.edge_index = data.edge_index[:, :900]
    found = ns.IntegratedGradients(steps=8)(model, data, (7, 1))
    assert relative(found, whole_ig(model, data, data.x, 7, 1)) < 1e-4
    with open_model(model, data) as (opened, _):
        nodes = instances_of(opened).part(7).schema.shape[0]
    assert nodes < 100 if kind in LOCAL else nodes == NODES


def test_a_model_that_caches_its_features_is_not_mistaken_for_one_that_reads_them():
    model, data = made(lambda: geometric.SGConv(FEATURES, 3, K=2, cached=True)), lattice()
    model(data.x, data.edge_index)
    assert not ns.Gradient()(model, data, (7, 1)).any()


@pytest.mark.parametrize("scope", ["symmetry", "any"])
@pytest.mark.parametrize("layer", [geometric.GCNConv, geometric.SAGEConv])
def test_a_witness_stands_on_the_whole_graph(layer, scope):
    model, data, explainer = made(lambda: Two(layer)), lattice(), ns.IntegratedGradients(steps=8)
    result = ns.attack(model, data, explainer, ns.Threat(0.4), ns.Distance(), target=(7, 1), scope=scope)
    assert result.forged.all()
    assert 0 < (result.inputs != data.x).any(1).sum() < 30
    assert (result.inputs - data.x).abs().max() <= 0.4 + 1e-6
    moved = (model(result.inputs, data.edge_index) - model(data.x, data.edge_index)).abs()
    assert (moved if scope == "symmetry" else moved[7]).max() < 1e-4
    assert relative(result.attributions, whole_ig(model, data, result.inputs, 7, 1)) < 1e-2
    assert torch.equal(result.frame().x, result.inputs)


def test_a_witness_that_the_whole_graph_refutes_is_sought_again(monkeypatch):
    # With the check of a subgraph's output made blind, the degrees at its edge are wrong.
    monkeypatch.setattr("nullsight.families.graphs.locality._ROUNDING", 1e9)
    model, data, explainer = made(Two), lattice(), ns.InputXGradient()
    options = {"threat": ns.Threat(0.4), "goal": ns.Distance(), "target": (7, 1)}
    attacked = ns.attack(model, data, explainer, **options).inputs
    stored = ns.audit(model, data, explainers=explainer, scopes="any", **options, **QUICK).findings[0].witnesses
    assert stored.nodes.shape == (1, NODES)
    for found in (attacked, stored.inputs[0]):
        assert (model(found, data.edge_index) - model(data.x, data.edge_index))[7].abs().max() < 1e-4


@pytest.mark.parametrize("layer", [geometric.GCNConv, geometric.SAGEConv])
def test_a_certificate_covers_the_edits_of_the_whole_graph(layer, monkeypatch):
    model, data, explainer = made(lambda: Two(layer)), lattice(), ns.InputXGradient()
    certificate = ns.certify(model, data, explainer, ns.Threat(0.2), target=(7, 1))
    monkeypatch.setattr(Locality, "around", lambda *_: None)
    found = ns.attack(model, data, explainer, ns.Threat(0.2), ns.Distance(), target=(7, 1), scope="symmetry")
    assert found.score > 0.1
    assert ((certificate.lower - 1e-6 <= found.attributions) & (found.attributions <= certificate.upper + 1e-6)).all()


def test_the_canonical_fix_is_the_same_on_a_subgraph():
    model, data = made(Two), lattice()
    hardened = ns.harden(ns.InputXGradient(), model, data, method="canonical")
    found = hardened(model, data, (7, 1))
    with open_model(model, data) as (opened, x):
        assert relative(found, hardened.explain(instances_of(opened).at(7), x, torch.tensor([1]))[0]) < 1e-4


def test_a_saved_audit_is_verified_against_its_graph(tmp_path):
    model, data = made(Two), lattice(3000)
    report = ns.audit(model, data, threat=ns.Threat(0.4), goal=ns.Distance(), rows=3, **QUICK)
    stored = report.findings[-1].witnesses
    assert len(stored) == 3
    assert stored.inputs.shape[1] < 40
    report.save(tmp_path)
    assert any(f"node {row}: " in report.html() for row in stored.rows.tolist())
    assert ns.verify(tmp_path, model, inputs=data)
    rewired = Data(x=data.x, edge_index=lattice(3000, seed=1).edge_index)
    assert "the rows are not the audited ones" in ns.verify(tmp_path, model, inputs=rewired).problems
    with pytest.raises(ns.InputError, match="edges"):
        ns.verify(tmp_path, model)


def test_a_model_that_is_closed_over_its_edges_keeps_whole_witnesses():
    data = lattice()
    model = Custom(lambda m, x: m.inner(x, m.edges), inner=made(Two), edges=data.edge_index)
    with open_model(model, data.x) as (opened, _):
        assert instances_of(opened).part(7).schema.shape[0] < 30
    report = ns.audit(model, data.x, threat=ns.Threat(0.4), goal=ns.Distance(), target=([7, 90], None), **QUICK)
    stored = report.findings[-1].witnesses
    assert model.edges is data.edge_index
    assert stored.inputs.shape == (2, *data.x.shape)
    assert (model(stored.inputs[0]) - model(data.x))[stored.rows[0]].abs().max() < 1e-4
    assert ns.verify(report, model)


def test_indicators_are_audited_without_a_threat():
    data = lattice()
    data.x = (data.x > 0.7).float()
    report = ns.audit(
        made(Two), data, goal=ns.Distance(0.1), rows=2, reference=lattice(150).update({"x": data.x[:150]}), **QUICK
    )
    assert report.subject["movable"] == data.x.numel()
    assert report.findings[-1].counts["forgeable"] == 2
    assert any("fractions" in choice for choice in report.choices)


def test_a_mask_says_which_nodes_to_sample_from():
    model, data, mask = made(Two), lattice(), torch.arange(NODES) % 100 == 5
    options = {"explainers": "gradient", "scopes": "symmetry", **QUICK}
    audited = ns.audit(model, data, target=(mask, None), rows=2, **options).findings[0].measures["row"]
    assert len(audited) == 2
    assert mask[audited].all()
    for nodes in (mask[:10], [3, NODES], [3, 3]):
        with pytest.raises(ns.InputError, match="nodes"):
            ns.audit(model, data, target=(nodes, None), **options)


@pytest.mark.slow
def test_each_graph_of_a_batch_is_a_row():
    model, graphs = made(Pooled), [lattice(nodes, seed=nodes) for nodes in (5, 9, 7)]
    batch, explainer = Batch.from_data_list(graphs), ns.IntegratedGradients(steps=8)
    expected = sum(whole_ig(model, batch, batch.x, graph, 1) for graph in range(3))
    assert relative(explainer(model, batch, 1), expected) < 1e-4
    assert relative(explainer(model, graphs[1], 1), expected[5:14]) < 1e-4
    options = {"threat": ns.Threat(0.4), "goal": ns.Distance()}
    result = ns.attack(model, batch, explainer, **options, scope="symmetry")
    assert result.forged.tolist() == [True] * 3
    assert (called(model, batch)(result.inputs) - called(model, batch)(batch.x)).abs().max() < 1e-4
    report = ns.audit(ns.adapt(model, task="classification"), DataLoader(graphs), **options, **QUICK)
    assert report.subject["things"] == "graphs"
    assert report.findings[0].rows["forgeable"] == [0, 1, 2]
    assert ns.verify(report, model, inputs=batch)


def test_graphs_that_cannot_be_used_are_refused():
    mixed, data = HeteroData(), lattice()
    mixed["user"].x = data.x
    for model, graph, cause in (
        (Two(), mixed, "one kind of node"),
        (Two(), Data(edge_index=data.edge_index), "no matrix of node features"),
        (Two(), Data(x=data.x), "argument 'edge_index'"),
        (Two(), Data(x=data.x[:, :5], edge_index=data.edge_index), "failed on the graph"),
    ):
        with pytest.raises(ns.InputError, match=cause):
            ns.audit(model, graph, **QUICK)
