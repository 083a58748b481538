"""Argument checks, routing and autograd: what stands between a public call and its kernel."""
