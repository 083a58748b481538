"""Drop-in subclasses of the torch.nn layers."""
