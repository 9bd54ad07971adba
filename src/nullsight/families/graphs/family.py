"""What graphs add. A subgraph is an ordinary network, so they need no search or proof of their own."""

from nullsight.core.family import Family
from nullsight.families.graphs.adapter import Graphs
from nullsight.families.graphs.instances import nodes_of
from nullsight.families.graphs.schema import GraphSchema, as_graph

FAMILY = Family(adapters=[Graphs()], schemas=[GraphSchema], source=as_graph, instances=nodes_of)
