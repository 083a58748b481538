"""Find the norms in a graph of torch calls, and replace each with one fused call."""
