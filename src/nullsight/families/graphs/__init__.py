"""Graphs: node features as inputs, and the subgraph that one prediction depends on."""
