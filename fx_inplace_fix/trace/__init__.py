"""Records a forward as an fx graph, with the assumptions under which the graph is true."""
