"""Plans the cheapest right repair for each hazard, and rewrites the graph."""
