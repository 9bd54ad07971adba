"""Models of graphs: how they are called, and the part of a graph that one prediction depends on."""
