"""Records a forward as an fx graph, with the preconditions under which the graph is true."""
