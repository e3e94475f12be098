rack: {nodes: 9, spares: 1}
