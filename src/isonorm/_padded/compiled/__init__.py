"""An exact model under `torch.compile`. It imports the compiler, so only compiled code imports it.

Note [Compiling]
Masks are read, and results are put back, as in eager mode. In between, a method on batches is
replaced by a graph:

1. `capture.py` has Dynamo trace the method on plain tensors of the padded shapes, with every size
   dynamic. That is the stock model's graph, with Dynamo's guards on attributes, modes and hooks.
2. `graph.py` runs that graph through the rules on a `TracedBatch`, which gives a graph on packed
   data, and hands this to the user's backend.
3. Before each call it holds Dynamo's guards on the padded sizes against every sample's sizes. So
   each sample takes the branches that it would take alone.

A method that cannot be captured runs eagerly, and the `forward` of each submodule is tried instead.
"""
