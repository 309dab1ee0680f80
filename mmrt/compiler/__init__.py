"""From a prepared graph to bytecode: scheduling, lowering, fusion, packing and the arena."""
