# For the examples whose synthetic racks have two nodes, to keep them short.
rack: {nodes: 2, spares: 0}
